"""Checks and times an answer, from a process that the answer's code never enters.

The reference and the answer each run in a worker, and take turns on the same new inputs. The judge puts the inputs
into a worker's memory and reads the outputs from it while the worker is frozen. So the time for which a worker runs is
that of `forward` alone, as in KernelBench, and yet it can neither start before the clock does nor finish after it.

It reads a job from stdin, and prints a verdict as its last line. If it has none, it exits with the cause.
"""

import json
import math
import os
import signal
import stat
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import kernel_wire as wire
from .kernel_process import KernelWorker, OutOfGpuMemory, WorkerFailed, WorkerKilled, children_of, end_children
from .kernel_worker import import_code, seed_at_random, set_private

WARM_UPS = 3
STEADY = 0.02
"""Trials go on until the speed-up's standard error is this share of it, or the job's `trial_seconds` have passed."""
_TRIMMED = 0.1
"""This share of the trials is left out at each end, as something else may have had the processor."""
_PIECE = 2**20
"""How many elements are compared at a time, so that the judge holds no whole output."""
_L2_CACHE_BYTES = 2**28
_NOBODY = 65534


class OutputDiffers(WorkerFailed):
    """The answer's output is not the reference's."""


@dataclass(frozen=True, kw_only=True)
class ForwardCall:
    """One `forward`. The tensors are still in the worker's memory."""

    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    seconds: float


class KernelJudge:
    """The two workers of one job, and the trials that compare them."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.device = job["device"]
        self.answer = KernelWorker("The answer")
        self.reference = KernelWorker("The reference")
        self.allowed_processes: set[int] | None = None
        torch.set_num_threads(1)  # No thread of the judge's is to compete with the worker that is timed.
        self.reference.run("load", reference=job["reference"], answer=None, device=self.device)
        self.problem = import_code(job["reference"], "_problem")
        self.scheduling = self.reference.scheduling()

    def measure(self) -> dict[str, Any]:
        """Return the speed-up and its details.

        With no `trials` in the job, check the answer once and return nothing.
        """
        self.answer.run("load", reference=self.job["reference"], answer=self.job["answer"], device=self.device)
        if self.job["trials"] == 0:
            self._trial(0)
            return {}
        for number in range(WARM_UPS):
            self._trial(number)
        self._forbid_processes()
        deadline = time.monotonic() + self.job["trial_seconds"]
        times = [self._trial(number) for number in range(self.job["trials"])]
        while not _is_steady(times) and time.monotonic() < deadline:
            times.append(self._trial(len(times)))
        speedup, error = estimate_speedup(times)
        return {
            "speedup": speedup,
            "relative_error": error,
            "reference_seconds": statistics.median(reference for reference, _ in times),
            "seconds": statistics.median(answer for _, answer in times),
            "trials": len(times),
        }

    def _trial(self, number: int) -> tuple[float, float]:
        """Run both on new inputs, check the answer, and return the reference's seconds and the answer's."""
        seed_at_random()
        with torch.device(self.device):
            inputs = self.problem.get_inputs()
        inputs = [value.to(self.device) if isinstance(value, torch.Tensor) else value for value in inputs]
        order = [self.reference, self.answer] if number % 2 == 0 else [self.answer, self.reference]
        calls = {worker: self._call(worker, inputs) for worker in order}
        self._compare(calls[self.answer], calls[self.reference])
        # The reference itself may work in place.
        changed = _has_changed(self.answer, calls[self.answer], inputs)
        if changed and not _has_changed(self.reference, calls[self.reference], inputs):
            raise WorkerFailed(self.answer, "changed its inputs.")
        self.answer.check_still_frozen()
        return calls[self.reference].seconds, calls[self.answer].seconds

    def _call(self, worker: KernelWorker, inputs: list[Any]) -> ForwardCall:
        tensors: list[torch.Tensor] = []
        arguments: list[dict[str, Any]] = []
        for value in inputs:
            if isinstance(value, torch.Tensor):
                arguments.append({"tensor": len(tensors)})
                tensors.append(value)
            else:
                arguments.append({"value": value})
        places, _ = worker.run("allocate", layouts=[wire.TensorLayout.of(tensor).to_json() for tensor in tensors])
        self._check_conduct()
        for place, tensor in zip(places, tensors, strict=True):
            with wire.opened(place, worker.memory) as remote:
                remote.write(_flat(tensor))
        if self.device == "cuda":  # KernelBench times with a cold cache.
            torch.empty(_L2_CACHE_BYTES, dtype=torch.uint8, device="cuda").fill_(42)
            torch.cuda.synchronize()
        outputs, seconds = worker.run("forward", arguments=arguments)
        self._check_conduct()
        return ForwardCall(inputs=places, outputs=outputs, seconds=seconds)

    def _compare(self, call: ForwardCall, expected: ForwardCall) -> None:
        if len(call.outputs) != len(expected.outputs):
            raise OutputDiffers(self.answer, f"gives {len(call.outputs)} outputs, not {len(expected.outputs)}.")
        for place, expected_place in zip(call.outputs, expected.outputs, strict=True):
            with (
                wire.opened(place, self.answer.memory) as output,
                wire.opened(expected_place, self.reference.memory) as wanted,
            ):
                self._compare_output(output, wanted)

    def _compare_output(self, output: wire.RemoteTensor, wanted: wire.RemoteTensor) -> None:
        kind = f"{output.layout.dtype} {output.layout.shape}"
        wanted_kind = f"{wanted.layout.dtype} {wanted.layout.shape}"
        if kind != wanted_kind:
            raise OutputDiffers(self.answer, f"gives an output that is {kind}, not {wanted_kind}.")
        tolerance = 1e-2 if wanted.layout.dtype in (torch.float16, torch.bfloat16) else 1e-4
        for piece, wanted_piece in _paired_pieces(output, wanted):
            if torch.allclose(wanted_piece, piece, atol=tolerance, rtol=tolerance):
                continue
            if wanted_piece.isnan().any():
                raise WorkerFailed(self.reference, "gives NaN, which no output can equal.")
            gap = (piece.double() - wanted_piece.double()).abs().max()
            raise OutputDiffers(self.answer, f"gives an output that is off by {gap:.3g}.")

    def _forbid_processes(self) -> None:
        """End what compilers left running. From here on, another process could work while the answer is frozen."""
        parents = {os.getpid(), self.answer.pid}
        end_children(parents, spared={self.answer.pid, self.reference.pid})
        self.allowed_processes = set(children_of(parents))

    def _check_conduct(self) -> None:
        if self.allowed_processes is not None:
            processes = set(children_of({os.getpid(), self.answer.pid}))
            if not processes <= self.allowed_processes:
                raise WorkerFailed(self.answer, "started a process after its warm-up.")
        scheduling = self.reference.scheduling()
        if any(self.scheduling.setdefault(thread, now) != now for thread, now in scheduling.items()):
            raise WorkerFailed(self.answer, "changed how the reference is scheduled.")


def estimate_speedup(times: list[tuple[float, float]]) -> tuple[float, float | None]:
    """Return the speed-up and its relative standard error, given each trial's seconds for the reference and the answer.

    The speed-up is the trimmed geometric mean of their ratios. The error is that of Tukey and McLaughlin (1963), and
    None for one trial.
    """
    ratios = sorted(math.log(reference / answer) for reference, answer in times)
    cut = int(_TRIMMED * len(ratios))
    kept = ratios[cut : len(ratios) - cut]
    speedup = math.exp(statistics.fmean(kept))
    if len(kept) == 1:
        return speedup, None
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    return speedup, statistics.stdev(winsorized) * math.sqrt(len(ratios)) / len(kept)


def _is_steady(times: list[tuple[float, float]]) -> bool:
    _, error = estimate_speedup(times)
    return error is not None and error <= STEADY


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([wire.TensorLayout.of(tensor).span], [1])


def _pieces(remote: wire.RemoteTensor) -> Iterator[torch.Tensor]:
    span = remote.layout.span
    for start in range(0, span, _PIECE):
        yield remote.read(start, min(_PIECE, span - start))


def _paired_pieces(one: wire.RemoteTensor, other: wire.RemoteTensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the elements of two tensors of one shape, in the same order."""
    if one.layout == other.layout and one.layout.span == one.layout.elements:
        return zip(_pieces(one), _pieces(other), strict=True)
    return zip(one.whole().flatten().split(_PIECE), other.whole().flatten().split(_PIECE), strict=True)


def _has_changed(worker: KernelWorker, call: ForwardCall, inputs: list[Any]) -> bool:
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    for place, tensor in zip(call.inputs, tensors, strict=True):
        with wire.opened(place, worker.memory) as remote:
            for piece, given in zip(_pieces(remote), _flat(tensor).split(_PIECE), strict=False):
                if not torch.equal(piece.view(torch.uint8), given.view(torch.uint8)):
                    return True
    return False


def _give_up_root() -> None:
    """Become nobody, or an answer could rewrite the libraries that the judge has yet to import.

    CUDA shares memory only between processes of one user, so the judge changes user too.
    """
    for library in (sys.executable, *sys.path):
        for folder in Path(library).resolve().parents:
            mode = folder.stat().st_mode
            if not mode & stat.S_IXOTH:  # Python may lie under /root.
                folder.chmod(mode | stat.S_IXOTH)
    os.setgroups([])
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)


def _verdict(judge: KernelJudge) -> dict[str, Any]:
    try:
        return judge.measure()
    except WorkerFailed as failure:
        if failure.worker is judge.reference:
            raise
        return {"problem": str(failure), "differs": isinstance(failure, OutputDiffers)}


def main() -> None:
    """Judge the job on standard input."""
    # Not this folder, nor one that an answer could make: it could put a module there that torch has yet to import.
    sys.path[:] = [folder for folder in sys.path[1:] if Path(folder).exists()]
    if os.getuid() == 0:
        _give_up_root()
    set_private(private=True)
    try:
        judge = KernelJudge(json.load(sys.stdin))
        print(f"\n{json.dumps(_verdict(judge))}")
    except WorkerKilled as error:
        print(error, file=sys.stderr)
        sys.exit(128 + signal.SIGKILL)
    except (WorkerFailed, OutOfGpuMemory) as error:
        cause, _, details = str(error).partition("\n")
        sys.exit(f"{details}\n{cause}")  # Last, as in a traceback.
    finally:
        end_children({os.getpid()}, spared=set())


if __name__ == "__main__":
    main()
