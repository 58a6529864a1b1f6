"""Plain values between the trainer's ranks, as MessagePack. torch's own way is pickle, over ports that have no key."""

from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class TorchCollectives:
    """All of them, over the default group or another that has them all. Every rank makes each call."""

    def __init__(self, group: Any = None) -> None:
        self.rank, self.size, self._group = dist.get_rank(), dist.get_world_size(), group

    def gather(self, value: T, kind: Any) -> list[T]:
        if self.rank:
            for tensor in _encoded(value):
                dist.send(tensor, 0, self._group)
            return []
        values = [value]
        for sender in range(1, self.size):
            dist.recv(size := torch.tensor([0]), sender, self._group)
            dist.recv(data := torch.empty(int(size), dtype=torch.uint8), sender, self._group)
            values.append(_decoded(data, kind))
        return values

    def share(self, value: T, kind: Any) -> T:
        size, data = _encoded(None if self.rank else value)
        dist.broadcast(size, 0, self._group)
        dist.broadcast(data := data.new_empty(int(size)) if self.rank else data, 0, self._group)
        return _decoded(data, kind) if self.rank else value

    def gather_everywhere(self, value: T, kind: Any) -> list[T]:
        return self.share(self.gather(value, kind), list[kind])


def _encoded(value: object) -> tuple[Tensor, Tensor]:
    msgspec.msgpack.Encoder().encode_into(value, data := bytearray())
    return torch.tensor([len(data)]), torch.frombuffer(data, dtype=torch.uint8)


def _decoded(data: Tensor, kind: Any) -> Any:
    return msgspec.msgpack.decode(data.numpy().data, type=kind)
