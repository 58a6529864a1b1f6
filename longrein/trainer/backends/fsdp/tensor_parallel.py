"""Splitting a layer among ranks: attention by heads, an MLP by its width, and experts whole.

Each rank runs the model's own code on its slices, and the partial results are added (arXiv:1909.08053).
"""

import copy
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

from longrein.models.adapters.base import SplitStyle
from longrein.types.errors import LongreinError

_PLACEMENTS: dict[SplitStyle, dict[str, Placement]] = {
    "colwise": {"": Shard(0), "weight": Shard(0), "bias": Shard(0), "lora_A": Replicate(), "lora_B": Shard(0)},
    "rowwise": {"weight": Shard(1), "bias": Replicate(), "lora_A": Shard(1), "lora_B": Replicate()},
    "per_head": {"weight": Replicate()},
}
"""For each style, the placement of each of a member's tensors. The empty name is for a member that is a tensor."""


def split_layer(layer: torch.nn.Module, plan: Mapping[str, SplitStyle], ranks: DeviceMesh) -> None:
    """Split each of the layer's blocks. A block is a module that ends in a rowwise member, such as `o_proj`."""
    last_members = [name for name, style in plan.items() if style == "rowwise"]
    blocks = [module for module in layer.modules() if any(hasattr(module, name) for name in last_members)]
    if not blocks:
        raise _refusal(layer, f"it has no {' or '.join(last_members)}")
    for block in blocks:
        # The experts of a layer are fused into a few tensors, where a plain block has modules.
        is_experts = any(isinstance(getattr(block, name, None), Tensor) for name in last_members)
        block.forward = _SplitBlock(block, plan, ranks, is_experts=is_experts).forward


class _SplitBlock:
    """A block whose parameters are divided among the ranks, and the forward method that computes with those."""

    def __init__(self, block: Any, plan: Mapping[str, SplitStyle], ranks: DeviceMesh, *, is_experts: bool) -> None:
        self._block = block
        self._ranks = ranks
        self._is_experts = is_experts
        self._biases_added_by_all = {f"{name}.bias" for name, style in plan.items() if style == "rowwise"}
        for name, parameter in list(block.named_parameters()):
            placement = Shard(0) if is_experts else _placement(block, plan, name, parameter)
            sliced = distribute_tensor(parameter.detach(), ranks, [placement], src_data_rank=None)
            owner, _, attribute = name.rpartition(".")
            setattr(block.get_submodule(owner), attribute, torch.nn.Parameter(sliced, parameter.requires_grad))
        self._plain = copy.copy(block)  # It shares the parameters, and keeps the forward method.
        if is_experts:
            self._plain.num_experts = block.num_experts // ranks.size()
            self._plain._is_expert_parallel = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        slices = {name: self._local_slice(name, parameter) for name, parameter in self._block.named_parameters()}
        args = tuple(map(self._local_input, args))
        kwargs = {name: self._local_input(value) for name, value in kwargs.items()}
        output = torch.func.functional_call(self._plain, slices, args, kwargs)
        if isinstance(output, tuple):
            return _AllReduce.apply(output[0], self._ranks, "forward"), *output[1:]
        return _AllReduce.apply(output, self._ranks, "forward")

    def _local_input(self, value: Any) -> Any:
        if self._is_experts and not value.is_floating_point():
            # These are the chosen experts. To transformers, one past this rank's last means another rank's.
            count = self._plain.num_experts
            local = value - self._ranks.get_local_rank() * count
            return local.where((local >= 0) & (local < count), count)
        if isinstance(value, Tensor) and value.requires_grad:
            return _AllReduce.apply(value, self._ranks, "backward")
        return value

    def _local_slice(self, name: str, parameter: Any) -> Tensor:
        # A weight that every rank holds whole gets only part of its gradient from each.
        grad_placements = [Partial()] if parameter.placements[0].is_replicate() else None
        local: Tensor = parameter.to_local(grad_placements=grad_placements)
        return local / self._ranks.size() if name in self._biases_added_by_all else local


def _placement(block: Any, plan: Mapping[str, SplitStyle], name: str, parameter: Tensor) -> Placement:
    member, _, inner_name = name.partition(".")
    style = plan.get(member)
    placement = _PLACEMENTS[style].get(inner_name.partition(".")[0]) if style else None
    spans_heads = style == "per_head" and parameter.shape != (block.head_dim,)
    if placement is None or spans_heads:
        raise _refusal(block, f"there is no rule for its {name}")
    return placement


def _refusal(module: Any, reason: str) -> LongreinError:
    return LongreinError(f"{type(module).__name__} cannot be split: {reason}. Set trainer.tensor_parallel = 1.")


class _AllReduce(torch.autograd.Function):
    """Adds over the ranks in one direction, and passes the tensor on as it is in the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: DeviceMesh, direction: Literal["forward", "backward"]) -> Tensor:
        ctx.ranks = ranks
        ctx.direction = direction
        return _summed(tensor, ranks) if direction == "forward" else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.direction == "backward":
            gradient = _summed(gradient, ctx.ranks)
        return gradient, None, None


def _summed(tensor: Tensor, ranks: DeviceMesh) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=ranks.get_group())
    return total
