"""The torch profiler's trace of one step on one rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile, record_function

from longrein.runtime.files import atomically


@contextmanager
def profiled(folder: Path, *, step: int, rank: int) -> Iterator[None]:
    """Trace the block on the CPU and any GPU, into a file in Chrome's trace format, which Perfetto opens."""
    with profile(record_shapes=True) as profiler, record_function(f"step {step}"):
        yield
    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / f"step-{step}-rank-{rank}.json") as draft:
        profiler.export_chrome_trace(str(draft))
