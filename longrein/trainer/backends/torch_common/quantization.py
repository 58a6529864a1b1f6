"""Quantization-aware training: the model computes with the values that a quantized engine holds.

After each step, the parameters are the master weights as the quantizer rounds them. Their gradient is applied to the
masters unchanged, which is the straight-through estimator (arXiv:1308.3432). The passes themselves cost nothing more.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from longrein.models.files import ModelFiles
from longrein.models.quantization.checkpoint import QuantizedCheckpoint
from longrein.models.quantization.formats import format_of
from longrein.models.quantization.quantizer import Quantizer
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.torch_common.pretrained import PartIndices, PretrainedTensors
from longrein.types.errors import LongreinError
from longrein.weights.quantize import original_of


@dataclass(frozen=True, kw_only=True)
class _MatrixPart:
    """What a rank holds of one quantized matrix of the files."""

    stored_name: str
    whole_shape: tuple[int, int]
    rows: Tensor
    columns: Tensor
    place: tuple[int | slice, ...]
    """Where it lies in the rank's part of the parameter, which may stack many experts."""
    quantizer: Quantizer


def is_served_quantized(folder: Path, head: Head) -> bool:
    """Return whether a model is to compute with quantized weights. A critic is not, since no engine serves it."""
    return head == "tokens" and format_of(ModelFiles(folder)) is not None


class QuantizedParameters:
    """The quantizers of one rank's parameters. A parameter that engines hold in bf16 has none, and is left as it is."""

    def __init__(self, served: Path, pretrained: PretrainedTensors, parts: Mapping[str, PartIndices]) -> None:
        """Read the scales of the `served` model for the `parts` that this rank holds of each parameter."""
        checkpoint = QuantizedCheckpoint(ModelFiles(served))
        self._is_release = original_of(ModelFiles(served)) is None
        self._matrices = {name: list(_matrix_parts(checkpoint, pretrained, name, part)) for name, part in parts.items()}

    @torch.no_grad()
    def round(self, name: str, values: Tensor) -> None:
        """Replace this rank's part of a parameter with what the engines hold for it."""
        for matrix in self._matrices[name]:
            values[matrix.place] = matrix.quantizer.round(values[matrix.place])

    @torch.no_grad()
    def start_masters(self, name: str, masters: Tensor) -> None:
        """Spread a release's fp32 master weights evenly over the values that have their codes.

        In the middle of those, all would be thousands of steps from another code, and the model would not learn.
        Spread out, a share of them changes code at each step, so that on average the weights follow their masters.
        """
        if not self._is_release:
            return
        for matrix in self._matrices[name]:
            # The sum of a draw for the row and one for the column is the same in every layout.
            generator = torch.Generator().manual_seed(zlib.crc32(matrix.stored_name.encode()))
            of_rows, of_columns = (torch.rand(size, generator=generator) for size in matrix.whole_shape)
            shares = of_rows[matrix.rows, None].to(masters.device) + of_columns[matrix.columns].to(masters.device)
            masters[matrix.place] = matrix.quantizer.dither(masters[matrix.place], shares.frac())


def _matrix_parts(
    checkpoint: QuantizedCheckpoint, pretrained: PretrainedTensors, name: str, part: PartIndices
) -> Iterator[_MatrixPart]:
    """Find the quantized matrices in a rank's part of a parameter: one, or each projection of each of its experts."""
    names_by_projection = pretrained.stored_names(name)
    if not any(checkpoint.is_quantized(stored_name) for names in names_by_projection for stored_name in names):
        return
    if not pretrained.keeps_stored_matrices(name):
        raise LongreinError(
            f"transformers splits or reorders {names_by_projection[0][0]} as it loads it, so this model cannot be "
            "trained quantized. Remove trainer.quantization."
        )
    shape = pretrained.shape(name)
    *stack, rows, columns = (part.get(dim, torch.arange(size)) for dim, size in enumerate(shape))
    experts = stack[0].tolist() if stack else [0]
    height = shape[-2] // len(names_by_projection)
    for projection, names in enumerate(names_by_projection):
        first, end = torch.searchsorted(rows, torch.tensor([projection, projection + 1]) * height).tolist()
        matrix_rows = rows[first:end] - projection * height
        for position, expert in enumerate(experts):
            if first < end and checkpoint.is_quantized(names[expert]):
                yield _MatrixPart(
                    stored_name=names[expert],
                    whole_shape=(height, shape[-1]),
                    rows=matrix_rows,
                    columns=columns,
                    place=(position, slice(first, end)) if stack else (slice(first, end),),
                    quantizer=checkpoint.quantizer(names[expert]).part(matrix_rows, columns),
                )
