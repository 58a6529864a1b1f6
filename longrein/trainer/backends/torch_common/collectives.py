"""Plain values between the trainer's ranks, as MessagePack. torch's own way is pickle, over ports that have no key."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class TorchCollectives:
    """The `ObjectCollectives` of a group of ranks, which by default has them all. Ranks are counted within it."""

    def __init__(self, group: Any = None) -> None:
        self._group = group or dist.group.WORLD
        self.rank = dist.get_rank(self._group)
        self.size = dist.get_world_size(self._group)

    def gather(self, value: T, kind: Any) -> list[T]:
        """Collect every rank's value on rank 0. The other ranks get an empty list."""
        if self.rank != 0:
            self.exchange({0: msgspec.msgpack.encode(value)}, None)
            return []
        return [value, *(msgspec.msgpack.decode(self._receive(sender), type=kind) for sender in range(1, self.size))]

    def share(self, value: T, kind: Any) -> T:
        """Return the first rank's value on every rank."""
        if self.size == 1:
            return value
        if self.rank == 0:
            for tensor in _length_and_bytes(msgspec.msgpack.encode(value)):
                dist.broadcast(tensor, group=self._group, group_src=0)
            return value
        length = torch.tensor([0])
        dist.broadcast(length, group=self._group, group_src=0)
        data = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(data, group=self._group, group_src=0)
        received: T = msgspec.msgpack.decode(data.numpy().data, type=kind)
        return received

    def gather_everywhere(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value, on every rank."""
        return self.share(self.gather(value, kind), list[kind])

    def exchange(self, outgoing: Mapping[int, bytes], sender: int | None) -> Any:
        """Send some ranks a message each, and return the message of `sender`, if there is one, as a buffer."""
        tensors = [(rank, tensor) for rank, data in outgoing.items() for tensor in _length_and_bytes(data)]
        sends: list[Any] = [dist.isend(tensor, group=self._group, group_dst=rank) for rank, tensor in tensors]
        incoming = None if sender is None else self._receive(sender)
        for send in sends:
            send.wait()
        return incoming

    def _receive(self, sender: int) -> memoryview:
        length = torch.tensor([0])
        dist.recv(length, group=self._group, group_src=sender)
        data = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(data, group=self._group, group_src=sender)
        return data.numpy().data


def _length_and_bytes(data: bytes) -> tuple[Tensor, Tensor]:
    return torch.tensor([len(data)]), torch.frombuffer(bytearray(data), dtype=torch.uint8)
