"""Gathering a model that is spread over the ranks, so that it can be published."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from longrein.trainer.backends.megatron.parameters import LocalParameter, ParameterSpec
from longrein.trainer.backends.megatron.stored_model import StoredModel
from longrein.trainer.backends.torch_common.collectives import TorchCollectives

BUCKET_ELEMENTS = 2**28
"""How much of the model is gathered at once, unless one tensor is larger. In bf16 it is 512 MiB."""


@dataclass(frozen=True, kw_only=True)
class _HeldPart:
    spec: ParameterSpec
    index: int
    shape: tuple[int, ...]
    rank: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class ParameterCatalog:
    """Which rank holds each part of some parameters. Every rank makes one, and takes part in each gathering."""

    def __init__(self, parameters: list[LocalParameter], stored: StoredModel) -> None:
        self._parameters = {parameter.spec: parameter for parameter in parameters}
        self._stored = stored
        local_parts = [
            _HeldPart(spec=parameter.spec, index=parameter.part, shape=(*parameter.tensor.shape,), rank=dist.get_rank())
            for parameter in parameters
            if not parameter.is_duplicate
        ]
        self._parts = defaultdict[str, dict[int, _HeldPart]](dict)
        """For each name, the parts by their index, each on the first rank that has it."""
        for rank_parts in TorchCollectives().gather_everywhere(local_parts, list[_HeldPart]):
            for part in rank_parts:
                self._parts[part.spec.name].setdefault(part.index, part)

    @property
    def names(self) -> set[str]:
        """The names of the parameters of all ranks."""
        return set(self._parts)

    def gather(
        self, values: Callable[[LocalParameter], Tensor], dtype: torch.dtype, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Gather the parameters' `values` on every rank, a bucket at a time, and yield them as the files have them."""
        for bucket in self._buckets():
            yield from self._gather_bucket(bucket, values, dtype, device)

    def _buckets(self) -> Iterator[list[list[_HeldPart]]]:
        bucket: list[list[_HeldPart]] = []
        bucket_size = 0
        for parts in self._parts_to_join():
            size = sum(part.size for part in parts)
            if bucket and bucket_size + size > BUCKET_ELEMENTS:
                yield bucket
                bucket = []
                bucket_size = 0
            bucket.append(parts)
            bucket_size += size
        yield bucket

    def _parts_to_join(self) -> Iterator[list[_HeldPart]]:
        """Yield the parts of each tensor. Experts that the files keep apart need no joining, so each part is alone."""
        for _, by_index in sorted(self._parts.items()):
            parts = [by_index[index] for index in range(len(by_index))]
            if self._stored.keeps_experts_apart(parts[0].spec):
                yield from ([part] for part in parts)
            else:
                yield parts

    def _gather_bucket(
        self,
        bucket: list[list[_HeldPart]],
        values: Callable[[LocalParameter], Tensor],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Iterator[tuple[str, Tensor]]:
        """Gather a bucket into one buffer, with one broadcast from each rank that holds any of it."""
        parts_by_rank = defaultdict(list)
        for part in itertools.chain(*bucket):
            parts_by_rank[part.rank].append(part)
        rank_sizes = [sum(part.size for part in rank_parts) for rank_parts in parts_by_rank.values()]
        buffer = torch.empty(sum(rank_sizes), dtype=dtype, device=device)
        received = {}
        for (rank, rank_parts), from_rank in zip(parts_by_rank.items(), buffer.split(rank_sizes), strict=True):
            for part, elements in zip(rank_parts, from_rank.split([part.size for part in rank_parts]), strict=True):
                received[part] = elements.view(part.shape)
                if rank == dist.get_rank():
                    received[part].copy_(values(self._parameters[part.spec]))
            dist.broadcast(from_rank, rank)

        for parts in bucket:
            first = parts[0]
            if len(bucket) == 1 and first.spec.is_routed_experts:  # They may take many GB, and are in order already.
                joined = buffer.view(-1, *first.shape[1:])
            else:
                joined = first.spec.joined([received[part] for part in parts])
            yield from self._stored.as_stored(first.spec, joined, first.index * first.shape[0])
