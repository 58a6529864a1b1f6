"""Getting a model onto the ranks. It is divided while it has no data, and each rank then reads only its own slices."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from longrein.models.adapters.base import ModelAdapter
from longrein.trainer.backends.fsdp.expert_parallel import spread_experts
from longrein.trainer.backends.fsdp.tensor_parallel import planned_blocks, split_block, split_experts
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.pretrained import PartIndices, PretrainedTensors, part_of, set_tensor
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError


def shard(
    root: Any, family: ModelAdapter, pretrained: PretrainedTensors, config: BackendConfig, dims: ParallelDims
) -> None:
    """Shard `root`, which holds the family's model, and load this rank's slices. What is trained is kept in fp32.

    A parameter that has values and is in no file, such as a new adapter's, keeps them, and they must be the same on
    every rank. All others are read from `pretrained`.
    """
    model = family.model
    initial_values = {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if not parameter.is_meta and not pretrained.stored_names(name)
    }
    shard_without_values(root, family, config, dims)
    for name, parameter in model.named_parameters():
        local = parameter.detach().to_local()
        if name in initial_values:
            local.copy_(part_of(initial_values[name], local_indices(parameter)))
        else:
            pretrained.read_into(name, local, local_indices(parameter))


def shard_without_values(root: Any, family: ModelAdapter, config: BackendConfig, dims: ParallelDims) -> None:
    """Shard `root` as `shard` does, and leave this rank's slices of the parameters for the caller to fill."""
    if config.cpu_offload and dims.device.type == "cpu":
        raise LongreinError("trainer.cpu_offload needs a GPU to offload from, and the trainer sees none.")
    _drop_values(family.model, dims.compute_dtype(config))
    _divide(root, family, config, dims)
    _allocate(root, torch.device("cpu") if config.cpu_offload else dims.device, dims.device)


def local_indices(tensor: Any) -> PartIndices:
    """Work out which part of a DTensor this rank holds, by dividing each dimension's indices as its placements say."""
    mesh = tensor.device_mesh
    indices: dict[int, Tensor] = {}
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        dim = placement.dim
        undivided = indices.get(dim, torch.arange(tensor.shape[dim]))
        along_dim = undivided.view([1] * dim + [-1])
        parts, _ = placement._split_tensor(along_dim, mesh.size(mesh_dim), with_padding=False)
        indices[dim] = parts[mesh.get_coordinate()[mesh_dim]].flatten()
    shape = [len(indices[dim]) if dim in indices else size for dim, size in enumerate(tensor.shape)]
    assert shape == list(tensor.to_local().shape), f"{tensor.placements} do not describe this rank's slice."
    return indices


def _drop_values(model: torch.nn.Module, frozen_dtype: torch.dtype) -> None:
    """Put every parameter on the meta device, in the dtype in which it is kept."""
    replacements: dict[Tensor, torch.nn.Parameter] = {}  # So that tied weights stay tied.
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter not in replacements:
            dtype = torch.float32 if parameter.requires_grad else frozen_dtype
            empty = torch.empty(parameter.shape, dtype=dtype, device="meta")
            replacements[parameter] = torch.nn.Parameter(empty, parameter.requires_grad)
        set_tensor(model, name, replacements[parameter])


def _divide(root: Any, family: ModelAdapter, config: BackendConfig, dims: ParallelDims) -> None:
    dtype = dims.compute_dtype(config)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy() if config.cpu_offload else OffloadPolicy()

    def shard_among(module: Any, ranks: DeviceMesh) -> None:
        sharded = fully_shard(module, mesh=ranks, mp_policy=precision, offload_policy=offload)
        if ranks.size() > 1:  # A rank that is alone would copy its gradient, to divide it by 1.
            # The loss is already weighted for the whole step, so ranks add their gradients and do not average them.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    if config.tensor_parallel > 1:
        for block, placements in planned_blocks(family, config.tensor_parallel).items():
            split_block(block, placements, dims.tensor)
    for experts in family.experts():
        if config.expert_parallel > 1:
            spread_experts(experts, dims)
            shard_among(experts, dims.expert_shards)
        elif config.tensor_parallel > 1:
            split_experts(experts, dims.tensor)

    layers = [module for module in root.modules() if type(module).__name__ in family.model._no_split_modules]
    for layer in reversed(layers):
        if config.activation_checkpointing:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        shard_among(layer, dims.shards)
    shard_among(root, dims.shards)


def _allocate(root: torch.nn.Module, parameter_device: torch.device, buffer_device: torch.device) -> None:
    """Give the parameters' slices their memory. The buffers keep their values."""
    buffers = dict(root.named_buffers(remove_duplicate=False))
    root.to_empty(device=parameter_device)
    for name, buffer in buffers.items():
        set_tensor(root, name, buffer.to(buffer_device))
