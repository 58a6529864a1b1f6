"""A policy's exported tensors together with those of the draft head that is trained beside it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from longrein.trainer.backends.fsdp.draft import DraftTrainer
from longrein.trainer.backends.torch_common.sharded_export import ShardSource
from longrein.trainer.backends.torch_common.tensors import named
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.tensor_shards import TensorShard

ExportedT = TypeVar("ExportedT", NamedTensor, TensorShard)


class ExportWithDraft:
    """The `ShardSource` of a policy with a draft head. The head's tensors replace any that come from the files.

    Where the files store copies of the embedding and the output matrix with the head, the policy's own are exported
    under both names. An engine shares those matrices with its draft, so a stale copy could overwrite them.
    """

    def __init__(self, policy: ShardSource, draft: DraftTrainer, device: torch.device) -> None:
        self._policy = policy
        self._draft = draft
        self._layout = draft.head.layout
        self._device = device

    def whole_tensors(self) -> Iterator[NamedTensor]:
        """Gather every tensor on every rank."""
        yield from self._with_copies(self._policy.whole_tensors())
        held = list(self._draft.held_shards())
        for name in self._draft.trained_names:
            whole = torch.zeros(self._layout.shapes[name], dtype=torch.bfloat16, device=self._device)
            for shard in held:
                if shard.name == name:
                    whole[shard.box.slices] = shard.values
            dist.all_reduce(whole.view(torch.uint8), dist.ReduceOp.MAX)  # A rank has each byte, or else has zero.
            yield named(name, whole)
        yield from self._fixed_tensors_of_head()

    def held_shards(self) -> Iterator[TensorShard]:
        """Yield views of this rank's parts of the parameters."""
        yield from self._with_copies(self._policy.held_shards())
        yield from self._draft.held_shards()

    def gathered_tensors(self) -> Iterable[tuple[str, Tensor]]:
        """Yield those of the policy. The head has none."""
        return self._policy.gathered_tensors()

    def fixed_tensors(self) -> Iterator[NamedTensor]:
        """Yield the tensors that are copied from the model's files."""
        yield from self._with_copies(self._policy.fixed_tensors())
        yield from self._fixed_tensors_of_head()

    def _with_copies(self, tensors: Iterable[ExportedT]) -> Iterator[ExportedT]:
        for tensor in tensors:
            if not tensor.name.startswith(self._layout.prefix):
                yield tensor
            if tensor.name in self._layout.copies:
                yield replace(tensor, name=self._layout.copies[tensor.name])

    def _fixed_tensors_of_head(self) -> Iterator[NamedTensor]:
        """Yield what has no gradient, such as a router's bias."""
        changing = {*self._draft.trained_names, *self._layout.copies.values()}
        for name in sorted(self._layout.shapes.keys() - changing):
            yield named(name, self._draft.stored[name])
