"""Converting between torch's tensors and those of safetensors files and weight deltas."""

from pathlib import Path

import safetensors
import torch
from torch import Tensor

from longrein.types.errors import LongreinError
from longrein.weights.codec import Bits
from longrein.weights.local_checkpoint import NamedTensor

_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}


class StoredTensors:
    """The tensors in a folder's safetensors files. Each is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.names: dict[str, Path] = {}
        """The file that holds each tensor."""
        for path in sorted(folder.glob("*.safetensors")):
            with safetensors.safe_open(path, "pt") as file:
                self.names |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise LongreinError(f"{self._folder} lacks the tensor {name}.")
        with safetensors.safe_open(self.names[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def named(name: str, tensor: Tensor) -> NamedTensor:
    """Wrap a tensor for export. It leaves its device only on the rank that encodes it."""

    def bits() -> Bits:
        return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")

    return NamedTensor(name=name, dtype=_DTYPE_NAMES[tensor.dtype], shape=tuple(tensor.shape), source=bits)
