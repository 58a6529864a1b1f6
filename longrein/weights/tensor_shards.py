"""A shard as a torch tensor, whose changes are found on the device that holds it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from longrein.weights.codec import Bits, FlatIndices
from longrein.weights.shards import Box, changes_on_host

_INTEGERS_BY_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, kw_only=True)
class TensorShard:
    """A box of a tensor, with its values on any device."""

    name: str
    shape: tuple[int, ...]
    """The whole tensor's shape."""
    offset: tuple[int, ...]
    """The index in the whole tensor of the first of `values`."""
    values: Tensor

    @classmethod
    def whole(cls, name: str, values: Tensor) -> Self:
        """Make the shard that is all of a tensor."""
        return cls(name=name, shape=tuple(values.shape), offset=(0,) * values.dim(), values=values)

    @property
    def box(self) -> Box:
        """Where the shard lies."""
        return Box(name=self.name, shape=self.shape, offset=self.offset, size=tuple(self.values.shape))

    def part(self, box: Box) -> Self:
        """Return a view of a box that lies within this shard."""
        index = [slice(run.start - start, run.stop - start) for run, start in zip(box.slices, self.offset, strict=True)]
        return replace(self, offset=box.offset, values=self.values[tuple(index)])

    def bits(self) -> Bits:
        """Return the box's elements on the host."""
        return _as_bits(self._integers())

    def changes_from(self, old: Bits) -> tuple[FlatIndices, Bits]:
        """Return the flat indices within the box at which it differs from `old`, in order, and its elements there."""
        if self.values.device.type == "cpu":  # There NumPy is several times as fast as torch at finding them.
            return changes_on_host(old, self.bits())
        return changes_on_device(old, self._integers())

    def _integers(self) -> Tensor:
        return self.values.contiguous().view(_INTEGERS_BY_WIDTH[self.values.element_size()]).view(-1)


def changes_on_device(old: Bits, new: Tensor) -> tuple[FlatIndices, Bits]:
    """Compare bits with a flat tensor of integers on that tensor's device, from which only the changes come back."""
    old_on_device = torch.from_numpy(old.view(f"<i{old.itemsize}")).to(new.device)
    changed = (old_on_device != new).nonzero().view(-1)
    return changed.cpu().numpy(), _as_bits(new[changed])


def _as_bits(integers: Tensor) -> Bits:
    return integers.cpu().numpy().view(f"<u{integers.element_size()}")
