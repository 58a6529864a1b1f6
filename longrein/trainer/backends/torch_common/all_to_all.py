"""The exchange behind context parallelism, in which ranks trade their share of the nodes for a share of the heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


class SeqAllToAll(torch.autograd.Function):
    """Divides one dimension among the ranks, and joins what they send along another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: DeviceMesh, divide: int, join: int) -> Tensor:
        """Send each rank its part of the dimension `divide`, and concatenate what comes back along `join`."""
        ctx.reverse = (ranks, join, divide)
        sent = torch.stack(tensor.chunk(ranks.size(), divide)).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks.get_group())
        return torch.cat(received.unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Make the opposite exchange with the gradient."""
        return SeqAllToAll.apply(gradient, *ctx.reverse), None, None, None
