"""Finds what a problem needs, by running it on tensors that have a shape and no memory.

It reads a job from stdin, and prints the fields of `Survey` in kernel_verifier.py as its last line.
"""

import json
import sys
import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .kernel_worker import as_tensors, build_model, import_code


class MemoryMeter(TorchDispatchMode):
    """A dispatch mode that follows the bytes which tensors hold, and whether an operation draws random numbers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}
        self.held = 0
        self.peak = 0
        self.is_random = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self.is_random |= torch.Tag.nondeterministic_seeded in operation.tags
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self.held -= self.sizes.pop(key)


def survey(reference: str) -> dict[str, Any]:
    """Return the sizes of a problem's weights, inputs and outputs, and the peak of its `forward`."""
    problem = import_code(reference, "_problem")
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), MemoryMeter() as meter:
        model = build_model(problem.Model, problem, "cpu")
        weights = meter.held
        inputs = problem.get_inputs()
        before = meter.held
        meter.peak = before
        meter.is_random = False
        outputs = as_tensors(model(*inputs), "cpu")
    return {
        "weights": weights,
        "inputs": before - weights,
        "outputs": sum(tensor.numel() * tensor.element_size() for tensor in outputs),
        "forward": meter.peak - before,
        "is_random": meter.is_random,
    }


def main() -> None:
    """Survey the job on standard input."""
    job = json.load(sys.stdin)
    sizes = survey(job["reference"])
    if job["device"] == "cuda":
        sizes["gpu"] = torch.cuda.get_device_properties(0).total_memory
    print(f"\n{json.dumps(sizes)}")


if __name__ == "__main__":
    main()
