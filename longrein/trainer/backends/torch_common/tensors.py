"""Converting between torch's tensors and those of safetensors files and weight deltas."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor

from longrein.models.files import ModelFiles
from longrein.types.errors import LongreinError
from longrein.weights.codec import Bits
from longrein.weights.local_checkpoint import NamedTensor, read_header

_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}
_STORED_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()} | {
    "F64": torch.float64,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@dataclass(frozen=True, kw_only=True)
class _StoredTensor:
    dtype: str
    shape: list[int]
    offset: int
    """Where its bytes begin in its file."""


class StoredTensors:
    """The tensors in a folder's safetensors files. Each is read when it is asked for.

    The headers are parsed once. The library would do so at each opening, or else keep all that was read mapped.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.names: dict[str, Path] = {}
        """The file that holds each tensor."""
        self._tensors: dict[str, _StoredTensor] = {}
        for path in ModelFiles(folder).weight_files():
            try:
                header, data_start = read_header(path)
            except safetensors.SafetensorError as error:
                raise LongreinError(f"{path} is damaged: {error}. Download or save the model again.") from error
            for name in sorted(header):
                entry = header[name]
                offset = data_start + entry["data_offsets"][0]
                self.names[name] = path
                self._tensors[name] = _StoredTensor(dtype=entry["dtype"], shape=entry["shape"], offset=offset)

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, 0, self._find(name).shape)

    def rows(self, name: str, rows: slice) -> Tensor:
        """Read only some of a tensor's rows."""
        row_count, *row_shape = self._find(name).shape
        start, stop, _ = rows.indices(row_count)
        return self._read(name, start * math.prod(row_shape), [stop - start, *row_shape])

    def empty(self, name: str) -> Tensor:
        """Return a tensor of the same shape on the meta device, for which nothing is read."""
        return torch.empty(self._find(name).shape, device="meta")

    def _find(self, name: str) -> _StoredTensor:
        if name not in self._tensors:
            raise LongreinError(f"{self._folder} lacks the tensor {name}.")
        return self._tensors[name]

    def _read(self, name: str, first_element: int, shape: list[int]) -> Tensor:
        stored = self._tensors[name]
        if stored.dtype not in _STORED_DTYPES:
            raise LongreinError(f"{self._folder} has {name} as {stored.dtype}. Use the model's bf16 checkpoint.")
        dtype = _STORED_DTYPES[stored.dtype]
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        with self.names[name].open("rb") as file:
            file.seek(stored.offset + first_element * dtype.itemsize)
            if file.readinto(data.data) != len(data):
                raise LongreinError(f"{self.names[name]} was cut short while it was being read.")
        return torch.from_numpy(data).view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def named(name: str, tensor: Tensor) -> NamedTensor:
    """Wrap a tensor for export. It leaves its device only on the rank that encodes it."""

    def bits() -> Bits:
        return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")

    return NamedTensor(name=name, dtype=_DTYPE_NAMES[tensor.dtype], shape=tuple(tensor.shape), source=bits)
