"""Splitting a layer among ranks: attention by heads, an MLP by its width, and experts whole.

Each rank runs the model's own code on its slices, and the partial results are added (arXiv:1909.08053).
"""

import copy
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

from longrein.types.errors import LongreinError

_PLACEMENTS: dict[str, Placement] = {
    r"(q|k|v|gate|up)_proj\.(weight|bias|lora_B\..*)|sinks": Shard(0),
    r"(o|down)_proj\.(weight|lora_A\..*)": Shard(1),
    r"\w+_proj\.(bias|lora_[AB]\..*)": Replicate(),
}
_ADDED_BY_ALL = re.compile(r"(o|down)_proj\.(base_layer\.)?bias")


def split_layer(layer: torch.nn.Module, ranks: DeviceMesh) -> None:
    parts = [module for module in layer.modules() if hasattr(module, "o_proj") or hasattr(module, "down_proj")]
    if not parts:
        raise _refusal(layer, "it has no o_proj or down_proj")
    for part in parts:
        _split(part, ranks)


def _split(part: Any, ranks: DeviceMesh) -> None:
    experts = isinstance(getattr(part, "down_proj", None), Tensor)
    for name, parameter in list(part.named_parameters()):
        placement = Shard(0) if experts else _placement(part, name, parameter)
        sliced = distribute_tensor(parameter.detach(), ranks, [placement], src_data_rank=None)
        owner, _, attribute = name.rpartition(".")
        setattr(part.get_submodule(owner), attribute, torch.nn.Parameter(sliced, parameter.requires_grad))
    plain = copy.copy(part)  # It shares the parameters, and keeps the forward method.
    if experts:
        plain.num_experts, plain._is_expert_parallel = part.num_experts // ranks.size(), True

    def given(value: Any) -> Any:
        if experts and not value.is_floating_point():  # The chosen experts. One past its last means another rank's.
            own = value - ranks.get_local_rank() * plain.num_experts
            return own.where((own >= 0) & (own < plain.num_experts), plain.num_experts)
        return _Sum.apply(value, ranks, "backward") if isinstance(value, Tensor) and value.requires_grad else value

    def forward(*args: Any, **kwargs: Any) -> Any:
        slices = {name: _slice(name, parameter, ranks) for name, parameter in part.named_parameters()}
        arguments = tuple(map(given, args)), {name: given(value) for name, value in kwargs.items()}
        output = torch.func.functional_call(plain, slices, *arguments)
        if isinstance(output, tuple):
            return _Sum.apply(output[0], ranks, "forward"), *output[1:]
        return _Sum.apply(output, ranks, "forward")

    part.forward = forward


def _placement(part: Any, name: str, parameter: Tensor) -> Placement:
    if re.fullmatch(r"[qk]_norm\.weight", name) and parameter.shape == (part.head_dim,):
        return Replicate()
    for pattern, placement in _PLACEMENTS.items():
        if re.fullmatch(pattern, name.replace("base_layer.", "")):
            return placement
    raise _refusal(part, f"there is no rule for its {name}")


def _slice(name: str, parameter: Any, ranks: DeviceMesh) -> Tensor:
    # A weight that every rank holds whole gets only part of its gradient from each.
    local: Tensor = parameter.to_local(grad_placements=[Partial()] if parameter.placements[0].is_replicate() else None)
    return local / ranks.size() if _ADDED_BY_ALL.fullmatch(name) else local


def _refusal(module: Any, why: str) -> LongreinError:
    return LongreinError(f"{type(module).__name__} cannot be split: {why}. Set trainer.tensor_parallel = 1.")


class _Sum(torch.autograd.Function):
    """Adds over the ranks in one direction, and passes the tensor on as it is in the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: DeviceMesh, direction: str) -> Tensor:
        ctx.ranks, ctx.direction = ranks, direction
        return _summed(tensor, ranks) if direction == "forward" else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _summed(gradient, ctx.ranks) if ctx.direction == "backward" else gradient, None, None


def _summed(tensor: Tensor, ranks: DeviceMesh) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=ranks.get_group())
    return total
