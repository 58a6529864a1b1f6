"""A model's files: reading one rank's part of a tensor from them, and giving a tensor the form that it has in them."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longrein.models.tree_attention import SCALAR_HEAD
from longrein.trainer.backends.megatron.parameters import LocalParameter, ParameterSpec
from longrein.trainer.backends.torch_common.pretrained import PretrainedTensors, part_of
from longrein.trainer.backends.torch_common.shards import experts_apart
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.weights.tensor_shards import TensorShard


class StoredModel:
    """The tensors in a model's files, under the names that transformers gives them as it loads them.

    Most files keep each expert's projections apart, while the model stacks a layer's experts in one tensor.
    """

    def __init__(self, folder: Path, hf_model: Any) -> None:
        """Match the files with `hf_model`, which is whole and on the meta device. Its buffers get their values."""
        self._tensors = StoredTensors(folder)
        self.pretrained = PretrainedTensors(folder, hf_model)

    def read_initial_values(self, parameter: LocalParameter, values: Tensor) -> None:
        """Fill `values` with a rank's part of a tensor, and read no other. A new adapter or head is in no file."""
        spec = parameter.spec
        indices = spec.part_indices(parameter.part, parameter.parts)
        values.zero_()
        if ".lora_A." in spec.name:
            values.copy_(part_of(_random_down_factor(spec), indices))
        elif ".lora_B." not in spec.name and (spec.name != SCALAR_HEAD or self.pretrained.stored_names(spec.name)):
            self.pretrained.read_into(spec.name, values, indices)

    def keeps_experts_apart(self, spec: ParameterSpec) -> bool:
        """Return whether this is a stack of experts of which the files have each one on its own."""
        return spec.is_routed_experts and len(self.pretrained.stored_names(spec.name)[0]) > 1

    def as_stored(self, spec: ParameterSpec, values: Tensor, first_row: int) -> Iterator[tuple[str, Tensor]]:
        """Yield a tensor under its names in the files. Experts that those keep apart may be a run from `first_row`."""
        names_by_projection = self.pretrained.stored_names(spec.name) or [[spec.name]]
        if not self.keeps_experts_apart(spec):
            [[name]] = names_by_projection
            yield name, values
            return
        for expert, projections in enumerate(values, first_row):
            for names, projection in zip(names_by_projection, projections.chunk(len(names_by_projection)), strict=True):
                yield names[expert], projection

    def shards_as_stored(self, spec: ParameterSpec, shard: TensorShard) -> Iterable[TensorShard]:
        """Turn a box of a tensor into boxes of the tensors that the files have for it."""
        names_by_projection = self.pretrained.stored_names(spec.name) or [[spec.name]]
        if self.keeps_experts_apart(spec):
            return experts_apart(shard, names_by_projection)
        [[name]] = names_by_projection
        return [replace(shard, name=name)]

    def tensors_outside(self, model_names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the files' tensors that are no part of the model's tensors with these names."""
        outside = self._tensors.names.keys() - model_names
        for model_name in model_names:
            for names in self.pretrained.stored_names(model_name):
                outside.difference_update(names)
        for name in sorted(outside):
            yield name, self._tensors[name]


def _random_down_factor(spec: ParameterSpec) -> Tensor:
    """Draw LoRA's first factor as peft does, from a seed that no layout changes."""
    adapted_weight = spec.name.replace(".lora_A.", ".")
    generator = torch.Generator().manual_seed(zlib.crc32(adapted_weight.encode(), torch.initial_seed() % 2**32))
    bound = spec.shape[1] ** -0.5
    return torch.empty(spec.shape).uniform_(-bound, bound, generator=generator)
