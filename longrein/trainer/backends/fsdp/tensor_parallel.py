"""Splitting layers among ranks by the model's own plan: attention by heads, an MLP by its width, and experts whole.

Each rank runs the model's own code on its slices, and the partial results are added (arXiv:1909.08053). What the plan
does not split from its input to its output, such as linear attention, every rank computes whole.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

from longrein.models.adapters.base import ModelAdapter
from longrein.types.errors import LongreinError

_PLACEMENTS: dict[str, dict[str, Placement]] = {
    "colwise": {"": Shard(0), "weight": Shard(0), "bias": Shard(0), "lora_A": Replicate(), "lora_B": Shard(0)},
    "rowwise": {"weight": Shard(1), "bias": Replicate(), "lora_A": Shard(1), "lora_B": Replicate()},
}
"""For each style, the placement of each of a member's tensors. The empty name is for a member that is a tensor."""
_REPLICATED_STYLES = {"replicated_with_grad_allreduce", "mla_kv_a_proj"}
_HEAD_NORMS = {"q_norm", "k_norm"}
_BEFORE_THE_HEADS = {"q_a_proj", "q_a_layernorm", "kv_a_layernorm", "indexer"}
"""The members of latent attention that serve every head alike. transformers' plans do not list them."""
_LAYER_NUMBER = re.compile(r"\.\d+\b")


def planned_blocks(family: ModelAdapter, parts: int) -> dict[Any, dict[str, Placement]]:
    """Return the placements of the parameters of each block, or refuse a model that cannot be split in `parts`.

    A block is a module that ends in a rowwise member, such as `o_proj`. The model may be on the meta device.
    """
    plan = family.tensor_parallel_plan()
    experts = family.experts()
    blocks = {}
    for name, module in family.model.get_decoder().named_modules():
        prefix = _LAYER_NUMBER.sub(".*", name) + "."
        members = {parameter_name.partition(".")[0] for parameter_name, _ in module.named_parameters()}
        styles = {member: plan[prefix + member] for member in members if prefix + member in plan}
        if "rowwise" in styles.values() and module not in experts:
            _check_heads(module, styles, parts)
            blocks[module] = {name: _placement(module, styles, name) for name, _ in module.named_parameters()}
    if not blocks and not experts:
        raise _refusal(family.model, "transformers has no plan that splits its attention or its MLPs")
    return blocks


def split_block(block: Any, placements: Mapping[str, Placement], ranks: DeviceMesh) -> None:
    """Divide a block from `planned_blocks` among ranks that all have the same tokens."""
    distribute_parameters(block, placements, ranks)
    block.forward = _SplitBlock(block, copy.copy(block), ranks).forward  # The copy keeps the forward method.


def split_experts(experts: Any, ranks: DeviceMesh) -> None:
    """Divide a layer's experts among ranks that all have the same tokens, so that no token needs to be sent."""
    local_experts = keep_local_experts(experts, ranks)
    local_experts._is_expert_parallel = True  # transformers then skips a choice that is one past the last expert.
    split = _SplitBlock(experts, local_experts, ranks)
    count = local_experts.num_experts

    def forward(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        local = chosen - ranks.get_local_rank() * count
        return split.forward(hidden, local.where((local >= 0) & (local < count), count), weights)

    experts.forward = forward


def keep_local_experts(experts: Any, ranks: DeviceMesh) -> Any:
    """Leave each rank a run of the experts. Returns a module whose forward method computes with such a run."""
    distribute_parameters(experts, {name: Shard(0) for name, _ in experts.named_parameters()}, ranks)
    local_experts = copy.copy(experts)
    local_experts.num_experts = experts.num_experts // ranks.size()
    return local_experts


def distribute_parameters(module: Any, placements: Mapping[str, Placement], ranks: DeviceMesh) -> None:
    """Replace each of a module's parameters by this rank's slice of it, with no communication."""
    for name, parameter in list(module.named_parameters()):
        sliced = distribute_tensor(parameter.detach(), ranks, [placements[name]], src_data_rank=None)
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, torch.nn.Parameter(sliced, parameter.requires_grad))


class _SplitBlock:
    """The forward method of a block whose parameters are divided. `plain` is a shallow copy with the original one."""

    def __init__(self, block: Any, plain: Any, ranks: DeviceMesh) -> None:
        self._block = block
        self._plain = plain
        self._ranks = ranks
        rowwise = [name for name, parameter in block.named_parameters() if parameter.placements[0] == Shard(1)]
        self._biases_added_by_all = {name.removesuffix("weight") + "bias" for name in rowwise}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        slices = {name: self._local_slice(name, parameter) for name, parameter in self._block.named_parameters()}
        args = tuple(map(self._local_input, args))
        kwargs = {name: self._local_input(value) for name, value in kwargs.items()}
        output = torch.func.functional_call(self._plain, slices, args, kwargs)
        if isinstance(output, tuple):
            return AllReduce.apply(output[0], self._ranks, "forward"), *output[1:]
        return AllReduce.apply(output, self._ranks, "forward")

    def _local_input(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad:
            return AllReduce.apply(value, self._ranks, "backward")
        return value

    def _local_slice(self, name: str, parameter: Any) -> Tensor:
        # A weight that every rank holds whole gets only part of its gradient from each.
        grad_placements = [Partial()] if parameter.placements[0].is_replicate() else None
        local: Tensor = parameter.to_local(grad_placements=grad_placements)
        return local / self._ranks.size() if name in self._biases_added_by_all else local


def _check_heads(block: Any, styles: Mapping[str, str], parts: int) -> None:
    """Refuse to cut a head in two. A layer may have fewer heads of keys than the config's `num_key_value_heads`."""
    if styles.get("k_proj") == "colwise" and hasattr(block, "head_dim"):
        heads = block.k_proj.out_features // block.head_dim
        if heads % parts:
            raise _refusal(block, f"{parts} ranks cannot divide a layer's key and value heads, which number {heads}")


def _placement(block: Any, styles: Mapping[str, str], name: str) -> Placement:
    member, _, inner_name = name.partition(".")
    style = styles.get(member, "")
    if member in _HEAD_NORMS and not style and block.get_parameter(name).shape == (block.head_dim,):
        return Replicate()
    if style in _REPLICATED_STYLES or member in _BEFORE_THE_HEADS:
        return Replicate()
    placement = _PLACEMENTS.get(style, {}).get(inner_name.partition(".")[0])
    if placement is None:
        raise _refusal(block, f"there is no rule for its {name}")
    return placement


def _refusal(module: Any, reason: str) -> LongreinError:
    return LongreinError(f"{type(module).__name__} cannot be split: {reason}. Set trainer.tensor_parallel = 1.")


class AllReduce(torch.autograd.Function):
    """Adds over the ranks in one direction, and passes the tensor on as it is in the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: DeviceMesh, direction: Literal["forward", "backward"]) -> Tensor:
        """Add the ranks' tensors, if that is the direction."""
        ctx.ranks = ranks
        ctx.direction = direction
        return _summed(tensor, ranks) if direction == "forward" else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Add the ranks' gradients, if that is the direction."""
        if ctx.direction == "backward":
            gradient = _summed(gradient, ctx.ranks)
        return gradient, None, None


def _summed(tensor: Tensor, ranks: DeviceMesh) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=ranks.get_group())
    return total
