"""The torch profiler's trace of one step on one rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from torch.profiler import profile, record_function

from longrein.runtime.files import atomically


@contextmanager
def profiled(folder: Path, step: int) -> Iterator[None]:
    """Of the CPU, and of the GPU if there is one. It is in Chrome's trace format, which Perfetto opens."""
    with profile(record_shapes=True) as profiler, record_function(f"step {step}"):
        yield
    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / f"step-{step}-rank-{dist.get_rank()}.json") as draft:
        profiler.export_chrome_trace(str(draft))
