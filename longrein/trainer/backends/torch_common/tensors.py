"""Converting between torch's tensors and those of safetensors files and weight deltas."""

from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from longrein.models.files import ModelFiles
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
        self._shapes: dict[str, list[int]] = {}
        for path in ModelFiles(folder).weight_files():
            try:
                with safetensors.safe_open(path, "pt") as file:
                    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            except safetensors.SafetensorError as error:
                raise LongreinError(f"{path} is damaged: {error}. Download or save the model again.") from error
            self.names |= dict.fromkeys(shapes, path)
            self._shapes |= shapes

    def __getitem__(self, name: str) -> Tensor:
        with self._open(name) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def rows(self, name: str, rows: slice) -> Tensor:
        """Read only some of a tensor's rows."""
        with self._open(name) as file:
            tensor: Tensor = file.get_slice(name)[rows]
        return tensor

    def empty(self, name: str) -> Tensor:
        """Return a tensor of the same shape on the meta device, for which nothing is read."""
        return torch.empty(self._shapes[name], device="meta")

    def _open(self, name: str) -> Any:
        if name not in self.names:
            raise LongreinError(f"{self._folder} lacks the tensor {name}.")
        return safetensors.safe_open(self.names[name], "pt")


def named(name: str, tensor: Tensor) -> NamedTensor:
    """Wrap a tensor for export. It leaves its device only on the rank that encodes it."""

    def bits() -> Bits:
        return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")

    return NamedTensor(name=name, dtype=_DTYPE_NAMES[tensor.dtype], shape=tuple(tensor.shape), source=bits)
