"""A rank's shards of the published tensors, and its copy of them, against which it finds what a step has changed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np

from longrein.weights.checksums import HASH_MODULUS, box_hash
from longrein.weights.codec import Bits, CorruptWeights, FlatIndices, TensorChange
from longrein.weights.local_checkpoint import NamedTensor


class Box(msgspec.Struct, frozen=True, kw_only=True):
    """Where a shard lies in a tensor: a run of indices along each dimension."""

    name: str
    shape: tuple[int, ...]
    """The whole tensor's shape."""
    offset: tuple[int, ...]
    """The first index along each dimension."""
    size: tuple[int, ...]
    """The number of indices along each dimension."""

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes the box out of the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size, strict=True))

    def in_whole_tensor(self, indices: FlatIndices) -> FlatIndices:
        """Turn flat indices within the box into flat indices within the whole tensor. Their order is kept."""
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        moved = indices + sum(start * stride for start, stride in zip(self.offset, strides, strict=True))
        for dim in range(1, len(self.shape)):
            skipped = (self.shape[dim] - self.size[dim]) * strides[dim]  # At each end of the box along this dimension.
            if skipped:
                moved += indices // math.prod(self.size[dim:]) * skipped
        return moved


class Shard(Protocol):
    """A box of one published tensor, with its present values, wherever they are."""

    @property
    def box(self) -> Box:
        """Where the shard lies."""

    def bits(self) -> Bits:
        """Return the box's elements on the host."""

    def changes_from(self, old: Bits) -> tuple[FlatIndices, Bits]:
        """Return the flat indices within the box at which it differs from `old`, in order, and its elements there."""


@dataclass(frozen=True)
class WholeTensor:
    """The `Shard` that is all of an exported tensor."""

    tensor: NamedTensor

    @property
    def box(self) -> Box:
        """The box that covers the tensor."""
        shape = tuple(self.tensor.shape)
        return Box(name=self.tensor.name, shape=shape, offset=(0,) * len(shape), size=shape)

    def bits(self) -> Bits:
        """Return the tensor's elements."""
        return self.tensor.bits

    def changes_from(self, old: Bits) -> tuple[FlatIndices, Bits]:
        """Compare the tensor with `old`, on the host."""
        return changes_on_host(old, self.tensor.bits)


def changes_on_host(old: Bits, new: Bits) -> tuple[FlatIndices, Bits]:
    """Return the indices at which two arrays differ, and the elements of `new` there."""
    changed = np.flatnonzero(old != new)
    return changed, new[changed]


class PublishedShards:
    """One rank's shards as they are in the newest version, in the host's memory.

    Over all ranks, each element of the version is held once. The copy takes no memory on the device, stays where it is
    when the trainer is offloaded, and can be read while the optimizer changes the weights.
    """

    def __init__(self, shards: Iterable[Shard], fixed: Iterable[Shard] = ()) -> None:
        """Copy the shards. Those that are `fixed` never change, and are not looked at again."""
        self._bits = {shard.box: shard.bits().copy() for shard in shards}
        self._changing = frozenset(self._bits)
        self._bits |= {shard.box: shard.bits().copy() for shard in fixed}
        self._boxes = defaultdict[str, list[Box]](list)
        for box in self._bits:
            self._boxes[box.name].append(box)

    def advance(self, shards: Iterable[Shard]) -> Iterator[TensorChange]:
        """Bring the copy up to date with the same shards as at the start, and yield the change of each that has one."""
        missing = set(self._changing)
        for shard in shards:
            box = shard.box
            if box not in missing:
                raise CorruptWeights(f"The exported weights have {box.name} {list(box.shape)}, unlike the first ones.")
            missing.remove(box)
            bits = self._bits[box]
            indices, new = shard.changes_from(bits)
            if len(indices):
                change = TensorChange(name=box.name, indices=box.in_whole_tensor(indices), old=bits[indices], new=new)
                bits[indices] = new
                yield change
        if missing:
            raise CorruptWeights(f"The exported weights lack {min(box.name for box in missing)}.")

    def hashes(self) -> dict[str, int]:
        """Compute what this rank's shards add to the hash of each tensor."""
        return {
            name: sum(box_hash(self._bits[box], box.shape, box.slices) for box in boxes) % HASH_MODULUS
            for name, boxes in self._boxes.items()
        }

    def of_tensor(self, name: str) -> list[tuple[Box, Bits]]:
        """List this rank's shards of one tensor, of which it may have none."""
        return [(box, self._bits[box]) for box in self._boxes.get(name, [])]
