"""An FSDP model's weights as its files have them: whole on every rank, or as each rank's shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from longrein.models.adapters.base import ModelAdapter
from longrein.models.lora import peft_name
from longrein.trainer.backends.fsdp.sharding import local_indices
from longrein.trainer.backends.torch_common.pretrained import PretrainedTensors
from longrein.trainer.backends.torch_common.shards import PartLayout, experts_apart
from longrein.trainer.backends.torch_common.tensors import StoredTensors, named
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.tensor_shards import TensorShard


@dataclass(frozen=True, kw_only=True)
class _StoredForms:
    """What becomes of each of the model's tensors in the files."""

    renamed: dict[str, str]
    """The parameters that the files have as they are, each with its name there."""
    stacked: dict[str, list[list[str]]]
    """The parameters that stack experts, each with the names of every projection of every expert."""
    others: set[str]
    """Buffers, and the parameters that transformers converts in any other way."""
    stored_names: set[str]
    """The names in the files of all of these."""


class FsdpExport:
    """The `ShardSource` of a model on FSDP, and its export of whole tensors."""

    def __init__(
        self,
        family: ModelAdapter,
        trained: Mapping[str, Any],
        pretrained: PretrainedTensors,
        *,
        folder: Path,
        device: torch.device,
        is_adapter: bool,
    ) -> None:
        self._family = family
        self._model = family.model
        self._trained = trained
        self._pretrained = pretrained
        self._folder = folder
        self._device = device
        self._is_adapter = is_adapter

    def whole_tensors(self) -> Iterator[NamedTensor]:
        """Gather every tensor on every rank, one module's at a time."""
        if self._is_adapter:
            for name, parameter in self._trained.items():
                yield named(peft_name(name), self._gathered(parameter))
            return
        for name, tensor in self._as_stored(self._state()):
            yield named(name, tensor)
        yield from self.fixed_tensors()

    def held_shards(self) -> Iterator[TensorShard]:
        """Yield views of this rank's parts of the parameters."""
        forms = self._stored_forms
        for name, layout in self._layouts.items():
            part = self._trained[name]._local_tensor.detach()
            if name in forms.renamed:
                yield from layout.shards(forms.renamed[name], part)
            else:
                for stack in layout.shards(name, part):
                    yield from experts_apart(stack, forms.stacked[name])

    def gathered_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers, and what the files have in another form than the model, such as transposed."""
        others = self._stored_forms.others
        if others:
            yield from self._as_stored({name: tensor for name, tensor in self._state().items() if name in others})

    def fixed_tensors(self) -> Iterator[NamedTensor]:
        """Yield what the trainer has not loaded and engines want, such as a vision tower."""
        if self._is_adapter:
            return
        stored = StoredTensors(self._folder)
        for name in stored.names:
            if self._family.is_untrained_part(name) and name not in self._stored_forms.stored_names:
                yield named(name, stored[name])

    @cached_property
    def _layouts(self) -> dict[str, PartLayout]:
        return {
            name: PartLayout(self._trained[name].shape, local_indices(self._trained[name]))
            for name in (*self._stored_forms.renamed, *self._stored_forms.stacked)
        }

    @cached_property
    def _stored_forms(self) -> _StoredForms:
        """Find what transformers makes of each tensor, by having it convert tensors with no data."""
        forms = _StoredForms(renamed={}, stacked={}, others=set(), stored_names=set())
        if self._is_adapter:
            forms.renamed.update({name: peft_name(name) for name in self._trained})
            return forms
        for tensors in _by_module(self._state()):
            empty = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
            stored = revert_weight_conversion(self._model, empty)
            forms.stored_names.update(stored)
            stored_name_of = {id(tensor): name for name, tensor in stored.items()}
            for name, tensor in empty.items():
                experts = self._pretrained.expert_names(name)
                if name not in self._trained:
                    forms.others.add(name)
                elif id(tensor) in stored_name_of:
                    forms.renamed[name] = stored_name_of[id(tensor)]
                elif experts and all(stored.keys() >= set(names) for names in experts):
                    forms.stacked[name] = experts
                else:
                    forms.others.add(name)
        return forms

    def _state(self) -> dict[str, Tensor]:
        """Return the model's parameters and stored buffers. A tied parameter is there once."""
        tied = {name for name, _ in self._model.named_parameters(remove_duplicate=False)} - set(self._trained)
        return {name: tensor for name, tensor in self._model.state_dict().items() if name not in tied}

    def _as_stored(self, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Gather one module's tensors at a time, and yield them as the model's files have them."""
        for tensors in _by_module(state):
            gathered = {name: self._gathered(tensor) for name, tensor in tensors.items()}
            # transformers fuses some tensors as it loads them, such as a layer's experts. Engines want them apart.
            yield from revert_weight_conversion(self._model, gathered).items()

    def _gathered(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        rounded: Any = tensor.detach().to(self._device, torch.bfloat16)
        whole: Tensor = rounded.full_tensor()
        return whole


def _by_module(state: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    tensors_by_module = defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in state.items():
        tensors_by_module[name.rpartition(".")[0]][name] = tensor
    return list(tensors_by_module.values())
