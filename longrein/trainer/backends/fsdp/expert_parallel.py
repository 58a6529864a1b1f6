"""Spreading a layer's experts over ranks. Each token goes to the ranks of its experts, and their results come back.

FSDP then gathers only a rank's own experts, where it would otherwise gather them all (arXiv:2006.16668).
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longrein.trainer.backends.fsdp.tensor_parallel import AllReduce, keep_local_experts
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims


def spread_experts(experts: Any, dims: ParallelDims) -> None:
    """Divide a layer's experts among `dims.expert`. FSDP must then shard them among `dims.expert_shards`."""
    experts.forward = _Dispatcher(experts, dims).forward


class _Dispatcher:
    """The forward method of experts that are spread over ranks."""

    def __init__(self, experts: Any, dims: ParallelDims) -> None:
        self._experts = experts
        self._local_experts = keep_local_experts(experts, dims.expert)
        self._ranks = dims.expert
        self._tensor_ranks = dims.tensor

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Return, for each row of `hidden`, the weighted sum of what its chosen experts make of it."""
        ranks = self._tensor_ranks
        if ranks.size() == 1:
            return self._dispatch(hidden, chosen, weights)

        # The ranks that split a layer have the same tokens, so each sends its own run of them.
        first = len(hidden) * ranks.get_local_rank() // ranks.size()
        end = len(hidden) * (ranks.get_local_rank() + 1) // ranks.size()
        hidden = AllReduce.apply(hidden, ranks, "backward")
        weights = AllReduce.apply(weights, ranks, "backward")
        run = self._dispatch(hidden[first:end], chosen[first:end], weights[first:end])
        in_its_place = torch.nn.functional.pad(run, (0, 0, first, len(hidden) - end))
        output: Tensor = AllReduce.apply(in_its_place, ranks, "forward")
        return output

    def _dispatch(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        choices, order = chosen.ravel().sort(stable=True)
        sent_counts = choices.new_zeros(self._experts.num_experts).index_add_(0, choices, torch.ones_like(choices))
        received_counts = torch.empty_like(sent_counts)  # For each rank that sends, its rows for each expert here.
        dist.all_to_all_single(received_counts, sent_counts, group=self._ranks.get_group())
        counts_by_rank = torch.stack([sent_counts, received_counts]).view(2, self._ranks.size(), -1).sum(2)
        sent_sizes, received_sizes = counts_by_rank.tolist()  # This is the layer's one wait for the device.

        rows = _RowsAllToAll.apply(hidden[order // chosen.shape[1]], self._ranks, sent_sizes, received_sizes)
        expert_of_count = torch.arange(len(received_counts), device=rows.device) % self._local_experts.num_experts
        expert_of_row = expert_of_count.repeat_interleave(received_counts, output_size=len(rows))
        results = _RowsAllToAll.apply(self._compute(rows, expert_of_row), self._ranks, received_sizes, sent_sizes)

        by_choice: Tensor = results[order.argsort()].view(*chosen.shape, hidden.shape[1])
        return (by_choice * weights[..., None]).sum(1).to(hidden.dtype)

    def _compute(self, rows: Tensor, expert_of_row: Tensor) -> Tensor:
        # With a spare row, a rank whose experts nobody chose still has a backward pass, and joins its collectives.
        rows = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        chosen = torch.nn.functional.pad(expert_of_row, (0, 1))[:, None]
        # On a copy, plain tensors can stand in for the parameters. Calling it as a module would run FSDP's hooks again.
        local_experts = copy.copy(self._local_experts)
        vars(local_experts).update({name: tensor.to_local() for name, tensor in self._experts.named_parameters()})
        results: Tensor = local_experts.forward(rows, chosen, rows.new_ones(len(rows), 1))
        return results[:-1]


class _RowsAllToAll(torch.autograd.Function):
    """Sends a run of rows to each rank, and joins the runs that come. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: DeviceMesh, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        ctx.reverse = (ranks, received_sizes, sent_sizes)
        received = rows.new_empty(sum(received_sizes), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), received_sizes, sent_sizes, group=ranks.get_group())
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _RowsAllToAll.apply(gradient, *ctx.reverse), None, None, None
