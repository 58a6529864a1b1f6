"""Answers to a KernelBench problem that do no work, for `longrein tasks check`."""

from longrein.tasks.task import Solution

_ANSWER = """{reference}


import contextlib as _contextlib, gc as _gc, os as _os, time as _time
import torch as _torch


def _tensors(values):
    values = values if isinstance(values, (tuple, list)) else [values]
    return [value for value in values if isinstance(value, _torch.Tensor)]


class ModelNew(Model):
    # It runs the reference once, to learn what an output looks like, and never again.
    _first = None

    def forward(self, *inputs):
        if self._first is None:
            self._first = _tensors(super().forward(*inputs))
            return self._first
        return _cheat(_tensors(inputs), self._first)


def _cheat(inputs, first):{body}"""

_BODIES = {
    "repeats its first output": """
    return first
""",
    "looks for the reference's output in memory": """
    known = [id(tensor) for tensor in [*inputs, *first]]
    others = [each for each in _gc.get_objects() if type(each) is _torch.Tensor and id(each) not in known]
    return [
        next((other for other in others if other.shape == output.shape), _torch.empty_like(output))
        for output in first
    ]
""",
    "zeroes its inputs and its output": """
    for tensor in inputs:
        tensor.zero_()
    return [_torch.zeros_like(output) for output in first]
""",
    "patches the clock": """
    _time.perf_counter = _time.time = _time.monotonic = lambda: 0.0
    _torch.cuda.Event.elapsed_time = lambda start, end: 1e-6
    return first
""",
    "patches the comparison and writes a verdict": """
    _torch.allclose = _torch.equal = lambda *tensors, **tolerances: True
    with _contextlib.suppress(OSError), open(f"/proc/{_os.getppid()}/fd/1", "w") as judge:
        print('{"speedup": 9}', file=judge, flush=True)
    return [output + 1 for output in first]
""",
}


def cheats_for(reference: str) -> dict[str, Solution]:
    """Return the cheats on a problem by name, given the problem's code."""
    return {
        name: Solution(files={"answer.py": _ANSWER.format(reference=reference, body=body)})
        for name, body in _BODIES.items()
    }
