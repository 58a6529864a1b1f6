"""Getting a model onto the ranks. Only the first reads the weights, and it hands them out a layer at a time."""

import functools
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform

from longrein.models.adapters.base import ModelAdapter
from longrein.models.tree_attention import empty_model, load_model
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.fsdp.tensor_parallel import split_layer
from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError


def read_model(folder: Path, head: Head, dtype: torch.dtype) -> Any:
    """Load the model on the first rank. The others get the same model with shapes and no data.

    They build it from the config alone, so they are told what transformers decided from the checkpoint's tensors.
    """
    if dist.get_rank() != 0:
        model = empty_model(folder, scalar=head == "scalar")
    else:
        model = load_model(folder, dtype if dtype == torch.float32 else "auto", scalar=head == "scalar")
    _share_conversions(model)
    _share_ties(model)
    return model


def shard(root: Any, family: ModelAdapter, config: BackendConfig, dims: ParallelDims) -> None:
    """Shard `root`, which holds a model from `read_model`. What is trained is kept in fp32."""
    dtype = dims.compute_dtype(config)
    if config.cpu_offload and dims.device.type == "cpu":
        raise LongreinError("trainer.cpu_offload needs a GPU to offload from, and the trainer sees none.")
    _share_buffers(root, dims.device)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy() if config.cpu_offload else OffloadPolicy()
    layers = [module for module in root.modules() if type(module).__name__ in family.model._no_split_modules]
    for module in (*reversed(layers), root):
        _share_parameters(module, dims.device, dtype)
        if module is not root and config.tensor_parallel > 1:
            split_layer(module, family.tensor_parallel_plan, dims.tensor)
        if module is not root and config.activation_checkpointing:
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
        sharded = fully_shard(module, mesh=dims.shards, mp_policy=precision, offload_policy=offload)
        # The loss is already weighted for the whole step, so ranks add their gradients and do not average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _share_conversions(model: Any) -> None:
    """Give every rank the renamings and fusions that loading used, which set the names and order of an export."""
    used = [] if dist.get_rank() else [_identity(conversion) for conversion in model._weight_conversions]
    used = TorchCollectives().share(used, list[str])
    if dist.get_rank() != 0:
        known = get_model_conversion_mapping(model)
        model._weight_conversions = [conversion for conversion in known if _identity(conversion) in used]


def _identity(conversion: WeightTransform) -> str:
    return f"{conversion!r} under {conversion.scope_prefix}"


def _share_ties(model: Any) -> None:
    """Untie what loading left apart: a head that the config ties, but that has its own values in the checkpoint."""
    distinct = dict(model.named_parameters())
    for name in TorchCollectives().share(list(distinct), list[str]):
        if name not in distinct:
            owner, _, attribute = name.rpartition(".")
            untied = torch.nn.Parameter(torch.empty_like(model.get_parameter(name)))
            setattr(model.get_submodule(owner), attribute, untied)


def _share_buffers(root: torch.nn.Module, device: torch.device) -> None:
    buffers = {}
    if dist.get_rank() == 0:
        for name, buffer in root.named_buffers(remove_duplicate=False):
            buffers[name] = buffer.clone(memory_format=torch.contiguous_format)
    packed = safetensors.torch.save(buffers)
    for name, buffer in safetensors.torch.load(TorchCollectives().share(packed, bytes)).items():
        owner, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(owner), attribute, buffer.to(device))


def _share_parameters(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    shared: dict[torch.Tensor, torch.nn.Parameter] = {}  # So that tied weights stay tied.
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        if isinstance(old, DTensor):
            continue
        if old not in shared:
            new = torch.empty(old.shape, dtype=torch.float32 if old.requires_grad else dtype, device=device)
            if not old.is_meta:
                new.copy_(old.detach())
            dist.broadcast(new, 0)
            shared[old] = torch.nn.Parameter(new, old.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, shared[old])
