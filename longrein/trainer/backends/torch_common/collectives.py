"""Plain values between the trainer's ranks, as MessagePack. torch's own way is pickle, over ports that have no key."""

from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class TorchCollectives:
    """The `ObjectCollectives` of all ranks, over the default group or another that has them all."""

    def __init__(self, group: Any = None) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._group = group

    def gather(self, value: T, kind: Any) -> list[T]:
        """Collect every rank's value on rank 0. The other ranks get an empty list."""
        if self.rank != 0:
            for tensor in _length_and_bytes(value):
                dist.send(tensor, 0, self._group)
            return []
        values = [value]
        for sender in range(1, self.size):
            length = torch.tensor([0])
            dist.recv(length, sender, self._group)
            data = torch.empty(int(length), dtype=torch.uint8)
            dist.recv(data, sender, self._group)
            values.append(_decoded(data, kind))
        return values

    def share(self, value: T, kind: Any) -> T:
        """Return the first rank's value on every rank."""
        if self.rank == 0:
            for tensor in _length_and_bytes(value):
                dist.broadcast(tensor, 0, self._group)
            return value
        length = torch.tensor([0])
        dist.broadcast(length, 0, self._group)
        data = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(data, 0, self._group)
        received: T = _decoded(data, kind)
        return received

    def gather_everywhere(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value, on every rank."""
        return self.share(self.gather(value, kind), list[kind])


def _length_and_bytes(value: object) -> tuple[Tensor, Tensor]:
    data = bytearray()
    msgspec.msgpack.Encoder().encode_into(value, data)
    return torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)


def _decoded(data: Tensor, kind: Any) -> Any:
    return msgspec.msgpack.decode(data.numpy().data, type=kind)
