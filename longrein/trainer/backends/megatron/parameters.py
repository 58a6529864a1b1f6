"""A model's tensors under names and shapes that no layout changes, and the part of each that a rank holds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longrein.trainer.backends.torch_common.pretrained import PartIndices

_ROUTED_EXPERTS = re.compile(r"\.experts\.\w+$")
_SPLIT_BY_ROWS = re.compile(
    r"(^|\.)(embed_tokens|lm_head|(q|k|v|q_b|kv_b|gate|up)_proj|in_proj_\w+|conv1d)\.(weight|bias|lora_B\.weight)$"
    r"|\.(sinks|A_log|dt_bias)$"
)
_SPLIT_BY_COLUMNS = re.compile(r"\.(o|out|down)_proj\.(weight|lora_A\.weight)$")
_QUERIES_KEYS_AND_VALUES = re.compile(r"\.linear_attn\.(in_proj_qkv|conv1d)\.")


@dataclass(frozen=True, kw_only=True)
class ParameterSpec:
    """A tensor of the whole model, and how the ranks divide it."""

    name: str
    """Its name in transformers' model, which is not always its name in the model's files."""
    shape: tuple[int, ...]
    """Its whole shape, without the rows that pad a vocabulary."""
    split_dim: int | None = None
    """The dimension along which it is divided, if it is."""
    sections: tuple[int, ...] = ()
    """If it is several projections in one, the rows of each. Every rank has its share of them all."""

    @property
    def is_routed_experts(self) -> bool:
        """Whether it stacks a layer's experts. Expert parallelism divides those, and tensor parallelism all else."""
        return _ROUTED_EXPERTS.search(self.name) is not None

    def part_shape(self, parts: int) -> list[int]:
        """Return the shape that each of so many ranks holds."""
        return [math.ceil(size / parts) if dim == self.split_dim else size for dim, size in enumerate(self.shape)]

    def part_indices(self, index: int, parts: int) -> PartIndices:
        """Return where one rank's part lies in the whole tensor. The last part of a vocabulary may be shorter."""
        if self.split_dim is None:
            return {}
        indices = torch.arange(self.shape[self.split_dim])
        sections = indices.split(self.sections or len(indices))
        return {self.split_dim: torch.cat([section.chunk(parts)[index] for section in sections])}

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Put the ranks' parts together into the whole tensor."""
        if len(parts) == 1:
            return parts[0]
        if not self.sections:
            return torch.cat(list(parts), self.split_dim or 0)[: self.shape[0]]
        sizes = [size // len(parts) for size in self.sections]
        pieces_by_section = zip(*(part.split(sizes) for part in parts), strict=True)
        return torch.cat([piece for pieces in pieces_by_section for piece in pieces])


def parameter_spec(name: str, shape: Sequence[int], text_config: Any) -> ParameterSpec:
    """Describe the tensor that has this name and whole shape in a model with this transformers config."""
    split_dim = None
    if _SPLIT_BY_ROWS.search(name) or _ROUTED_EXPERTS.search(name):
        split_dim = 0
    elif _SPLIT_BY_COLUMNS.search(name):
        split_dim = 1
    sections: tuple[int, ...] = ()
    if split_dim == 0 and _QUERIES_KEYS_AND_VALUES.search(name):
        key_rows = text_config.linear_num_key_heads * text_config.linear_key_head_dim
        sections = (key_rows, key_rows, shape[0] - 2 * key_rows)
    return ParameterSpec(name=name, shape=tuple(shape), split_dim=split_dim, sections=sections)


@dataclass(frozen=True, kw_only=True)
class LocalParameter:
    """This rank's part of one tensor of the model."""

    spec: ParameterSpec
    tensor: Any
    part: int
    """Which of the `parts` this is."""
    parts: int
    is_duplicate: bool
    """Whether another rank has the same values and answers for them. Data parallelism does not count here."""
