"""The one quantizer, which serves the trainer's forward pass, the export and the built-in engine.

A weight is stored as a code, and stands for `code * scale` rounded to bf16. The arithmetic is that of
compressed-tensors, to the bit: the weight is rounded to bf16 first, and a quotient by a bf16 scale is in bf16 too.

A matrix keeps its scales for good. So each weight is quantized alone, whichever rank holds its neighbors, and a
quantized weight gives its own code back. Scales that were worked out anew would move most of a release's INT4 weights.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from longrein.models.quantization.formats import QuantizationFormat

INT4_CODES_PER_WORD = 8
_INT4_LOWEST = -8
_INT4_HIGHEST = 7


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """The scales of one matrix, or of some of its rows and columns. They stay on the CPU, wherever the weights are."""

    code_dtype: torch.dtype
    """The dtype of FP8 codes, or `torch.int8` for INT4 codes that are not packed."""
    scales: Tensor  # [row blocks, column blocks]
    row_blocks: Tensor  # [rows]: which row of `scales` each row of the weights has
    column_blocks: Tensor  # [columns]

    @classmethod
    def of_blocks(cls, code_dtype: torch.dtype, scales: Tensor, *, shape: list[int], block: list[int]) -> Self:
        """Make the quantizer of a matrix that has one of the `scales` for each block of so many rows and columns."""
        return cls(
            code_dtype=code_dtype,
            scales=scales,
            row_blocks=torch.arange(shape[-2]) // block[0],
            column_blocks=torch.arange(shape[-1]) // block[1],
        )

    @classmethod
    def fit(cls, weights: Tensor, quantization: QuantizationFormat, block: list[int]) -> Self:
        """Choose the scales with which the codes span each block's largest weight. The blocks must fill the matrix."""
        blocks = weights.bfloat16().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        largest = blocks.abs().amax((1, 3))
        if quantization == "int4":
            code_dtype = torch.int8
            scales = largest / ((_INT4_HIGHEST - _INT4_LOWEST) / 2)
        else:
            code_dtype = torch.float8_e4m3fn
            scales = largest.float() / torch.finfo(code_dtype).max
        scales = scales.where(scales != 0, torch.finfo(scales.dtype).eps)
        return cls.of_blocks(code_dtype, scales, shape=list(weights.shape), block=block)

    @property
    def is_int4(self) -> bool:
        """Whether the codes are integers, and not FP8."""
        return self.code_dtype == torch.int8

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights."""
        return (*self.scales.shape[:-2], len(self.row_blocks), len(self.column_blocks))

    def part(self, rows: Tensor | slice, columns: Tensor | slice) -> Self:
        """Return the quantizer of some rows and columns, which may cut through blocks. It keeps only their scales."""
        kept_rows, row_blocks = self.row_blocks[rows].unique(return_inverse=True)
        kept_columns, column_blocks = self.column_blocks[columns].unique(return_inverse=True)
        scales = self.scales[kept_rows][:, kept_columns]
        return replace(self, scales=scales, row_blocks=row_blocks, column_blocks=column_blocks)

    def encode(self, weights: Tensor) -> Tensor:
        """Return the nearest code of each weight."""
        return self._codes(weights, self._scale_of_each(weights.device))

    def decode(self, codes: Tensor) -> Tensor:
        """Return the bf16 weights that the codes stand for."""
        return _weights(codes, self._scale_of_each(codes.device))

    def decode_at(self, indices: Tensor, codes: Tensor) -> Tensor:
        """Decode only the codes that have these indices in the flattened matrix."""
        width = len(self.column_blocks)
        return _weights(codes, self.scales[self.row_blocks[indices // width], self.column_blocks[indices % width]])

    def round(self, weights: Tensor) -> Tensor:
        """Return what an engine holds in place of these weights, in bf16."""
        scales = self._scale_of_each(weights.device)
        return _weights(self._codes(weights, scales), scales)

    def dither(self, weights: Tensor, shares: Tensor) -> Tensor:
        """Move each quantized weight to another fp32 value that has the same code.

        `shares` say where: 0 is halfway to the next code toward zero, and 1 is halfway to the next one away from it.
        """
        scales = self._scale_of_each(weights.device)
        codes = self._codes(weights, scales)
        levels = codes.float()
        if self.is_int4:
            step_inward = torch.ones_like(levels)
            step_outward = step_inward
        else:  # The codes of a float are in the order of their bits.
            magnitudes = codes.view(torch.uint8) & 0x7F
            step_inward = levels.abs() - (magnitudes.clamp(min=1) - 1).view(self.code_dtype).float()
            step_outward = ((magnitudes + 1).view(self.code_dtype).float() - levels.abs()).nan_to_num(0)
        offsets = (shares * (step_inward + step_outward) - step_inward) / 2
        moved = (levels.abs() + offsets) * torch.ones_like(levels).copysign(levels) * scales
        # Rounding to bf16 takes a few of those at the very edge over it.
        keeps_code = self._codes(moved, scales).view(torch.uint8) == codes.view(torch.uint8)
        return moved.where(keeps_code, weights.float())

    def _scale_of_each(self, device: torch.device) -> Tensor:
        of_columns = self.scales.to(device)[..., self.column_blocks.to(device)]
        return of_columns.index_select(-2, self.row_blocks.to(device))

    def _codes(self, weights: Tensor, scales: Tensor) -> Tensor:
        quotients = (weights.bfloat16() / scales).nan_to_num_(0)  # A release may give a block of zeros the scale 0.
        if self.is_int4:
            return quotients.clamp_(_INT4_LOWEST, _INT4_HIGHEST).round_().to(torch.int8)
        highest = torch.finfo(self.code_dtype).max
        return quotients.clamp_(-highest, highest).to(self.code_dtype)


def pack_int4(codes: Tensor) -> Tensor:
    """Pack each eight codes of a row into an int32, lowest bits first and offset by 8."""
    nibbles = (codes - _INT4_LOWEST).view(torch.uint8)
    return (nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)).contiguous().view(torch.int32)


def unpack_int4(words: Tensor) -> Tensor:
    """Undo `pack_int4`."""
    octets = words.view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2).view(torch.int8) + _INT4_LOWEST


def _weights(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float() * scales).bfloat16()
