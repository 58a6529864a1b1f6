"""A Megatron model's weights as its files have them: whole on every rank, or as each rank's shards."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from longrein.models.lora import peft_name
from longrein.trainer.backends.megatron.catalog import ParameterCatalog
from longrein.trainer.backends.megatron.parameters import LocalParameter
from longrein.trainer.backends.megatron.stored_model import StoredModel
from longrein.trainer.backends.torch_common.shards import PartLayout
from longrein.trainer.backends.torch_common.tensors import named
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.tensor_shards import TensorShard


class MegatronExport:
    """The `ShardSource` of a model on Megatron, and its export of whole tensors."""

    def __init__(
        self,
        parameters: list[LocalParameter],
        catalog: ParameterCatalog,
        stored: StoredModel,
        *,
        device: torch.device,
        is_adapter: bool,
    ) -> None:
        self._parameters = [parameter for parameter in parameters if not parameter.is_duplicate]
        self._catalog = catalog
        self._stored = stored
        self._device = device
        self._is_adapter = is_adapter

    def whole_tensors(self) -> Iterator[NamedTensor]:
        """Gather every tensor on every rank, a bucket at a time."""
        for name, tensor in self._catalog.gather(lambda parameter: parameter.tensor.data, torch.bfloat16, self._device):
            yield named(self._published_name(name), tensor)
        yield from self.fixed_tensors()

    def held_shards(self) -> Iterator[TensorShard]:
        """Yield views of this rank's parts of the parameters."""
        for parameter, layout in zip(self._parameters, self._layouts, strict=True):
            for shard in layout.shards(parameter.spec.name, parameter.tensor.data):
                for stored in self._stored.shards_as_stored(parameter.spec, shard):
                    yield replace(stored, name=self._published_name(stored.name))

    def gathered_tensors(self) -> Iterable[tuple[str, Tensor]]:
        """Return nothing, as every tensor that is trained is made of boxes of parameters."""
        return []

    def fixed_tensors(self) -> Iterator[NamedTensor]:
        """Yield such as a router's bias, a draft layer or a vision tower. A head that is not used is left out."""
        if not self._is_adapter:
            for name, tensor in self._stored.tensors_outside(self._catalog.names | {"lm_head.weight"}):
                yield named(name, tensor)

    @cached_property
    def _layouts(self) -> list[PartLayout]:
        return [
            PartLayout(parameter.spec.shape, parameter.spec.part_indices(parameter.part, parameter.parts))
            for parameter in self._parameters
        ]

    def _published_name(self, name: str) -> str:
        return peft_name(name) if self._is_adapter else name
