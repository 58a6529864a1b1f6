"""Reading an FP8 or INT4 checkpoint, in which a matrix is its codes and their scales."""

import math
import re
from collections.abc import Iterator
from typing import Any

import safetensors
import torch
from torch import Tensor

from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import PACKED_SUFFIX, fp8_block_shape
from longrein.models.quantization.quantizer import INT4_CODES_PER_WORD, Quantizer, unpack_int4
from longrein.types.errors import LongreinError

_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_CONSTANT = re.compile(r"(_scale_inv|_proj_scales?|\.(weight|input|activation|k|v)_scale|\.weight_shape)$")


class QuantizedCheckpoint:
    """A quantized model's tensors, under the names that they have in bf16. Each is read when it is asked for."""

    def __init__(self, files: ModelFiles) -> None:
        self._folder = files.folder
        self._fp8_block = fp8_block_shape(files)
        self._readers: dict[str, Any] = {}
        self.file_names: dict[str, str] = {}
        """The name of the file that holds each weight, whether it is quantized or not."""
        for path in files.weight_files():
            try:
                reader: Any = safetensors.safe_open(path, "pt")
            except safetensors.SafetensorError as error:
                raise LongreinError(f"{path} is damaged: {error}. Download or save the model again.") from error
            stored_names = reader.keys()
            self._readers |= dict.fromkeys(stored_names, reader)
            weights = [name.removesuffix(PACKED_SUFFIX) for name in stored_names if not _CONSTANT.search(name)]
            self.file_names |= dict.fromkeys(weights, path.name)
        self.constants = sorted(filter(_CONSTANT.search, self._readers))
        """The stored tensors that only a quantized model has: scales, and the shapes of packed matrices."""

    def is_quantized(self, name: str) -> bool:
        """Return whether the checkpoint has this weight as codes."""
        stored_name = self.stored_name(name)
        return stored_name != name or (name in self._readers and self.layout(name)[0].startswith("F8"))

    def stored_name(self, name: str) -> str:
        """Return the name under which the files have a weight or its codes."""
        return name + PACKED_SUFFIX if name + PACKED_SUFFIX in self._readers else name

    def layout(self, stored_name: str) -> tuple[str, tuple[int, ...]]:
        """Return a stored tensor's dtype, as safetensors spells it, and its shape."""
        header = self._readers[stored_name].get_slice(stored_name)
        return header.get_dtype(), tuple(header.get_shape())

    def stored(self, stored_name: str) -> Tensor:
        """Read a tensor as the files have it."""
        tensor: Tensor = self._readers[stored_name].get_tensor(stored_name)
        return tensor

    def weight(self, name: str) -> Tensor:
        """Read a weight. A quantized one comes in bf16."""
        if not self.is_quantized(name):
            return self.stored(name)
        quantizer = self.quantizer(name)
        codes = self.stored(self.stored_name(name))
        return quantizer.decode(unpack_int4(codes) if quantizer.is_int4 else codes)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Read every weight in turn."""
        for name in self.file_names:
            yield name, self.weight(name)

    def quantizer(self, name: str) -> Quantizer:
        """Return the quantizer of a weight that is quantized."""
        scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in self._readers), None)
        if scale_name is None:
            raise LongreinError(f"{self._folder} has the quantized tensor {name} and no scale for it.")
        scales = self.stored(scale_name)
        if scales.dim() < 2:  # One scale is for the whole matrix, or for a row.
            scales = scales.reshape(-1, 1)
        if scales.element_size() == 1:  # torch multiplies by no such type.
            scales = scales.float()

        codes = self.stored(self.stored_name(name))  # The file is mapped, so none of them is read.
        code_dtype = codes.dtype
        shape = list(codes.shape)
        if self.stored_name(name) != name:
            code_dtype = torch.int8
            shape[-1] *= INT4_CODES_PER_WORD
        block = [self._block_size(name, shape[dim], scales.shape[dim], dim) for dim in (-2, -1)]
        return Quantizer.of_blocks(code_dtype, scales, shape=shape, block=block)

    def decode_patch(self, stored_name: str, indices: Tensor, elements: Tensor) -> tuple[str, Tensor, Tensor]:
        """Turn new elements of a stored tensor, at flat indices, into a weight's name, flat indices and new values."""
        name = stored_name.removesuffix(PACKED_SUFFIX)
        if not self.is_quantized(name):
            return stored_name, indices, elements
        quantizer = self.quantizer(name)
        if quantizer.is_int4:
            indices = (indices[:, None] * INT4_CODES_PER_WORD + torch.arange(INT4_CODES_PER_WORD)).flatten()
            elements = unpack_int4(elements)
        return name, indices, quantizer.decode_at(indices, elements)

    def _block_size(self, name: str, size: int, scale_count: int, dim: int) -> int:
        """Work out how many of a matrix's rows or columns share a scale."""
        block_size = size // scale_count
        if self._fp8_block and 1 < scale_count < size:  # The last block may be smaller.
            block_size = self._fp8_block[dim]
        if not block_size or math.ceil(size / block_size) != scale_count:
            raise LongreinError(f"In {self._folder}, the scales of {name} do not fit it. Use the bf16 checkpoint.")
        return block_size
