"""A stage's tensors under names and shapes that no layout changes, and their conversion from and to Hugging Face's."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.types.errors import LongreinError

_EMBEDDING = "embedding.word_embeddings.weight"
_SCALAR_HEAD = "score.weight"
_SPLIT_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)"
)
_SPLIT_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight")


@dataclass(frozen=True, kw_only=True)
class ParameterSpec:
    """A tensor of the whole model, and how tensor parallelism divides it."""

    name: str
    """mbridge's name for it, with the layer and expert counted over the whole model. See also `has_hf_name`."""
    shape: tuple[int, ...]
    """Its whole shape, without the rows that pad a vocabulary."""
    split_dim: int | None
    """The dimension along which it is divided, if it is."""

    @property
    def has_hf_name(self) -> bool:
        """Whether it is a LoRA factor or a scalar head. mbridge knows neither, so they have Hugging Face's names."""
        return self.name.startswith(("model.", "score."))

    def part_shape(self, parts: int) -> list[int]:
        """Return the shape that each of so many ranks holds."""
        return [math.ceil(size / parts) if dim == self.split_dim else size for dim, size in enumerate(self.shape)]

    def part(self, whole: Tensor, index: int, parts: int) -> Tensor:
        """Cut one rank's part out of the whole tensor."""
        if self.split_dim is None:
            return whole
        padding = -whole.shape[self.split_dim] % parts
        if padding:
            whole = torch.cat([whole, whole.new_zeros(padding, *whole.shape[1:])])
        return torch.cat([fused.chunk(parts, self.split_dim)[index] for fused in whole.chunk(self._fused_count)])

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Put the ranks' parts together into the whole tensor."""
        if len(parts) == 1:
            return parts[0]
        pieces_by_projection = zip(*(part.chunk(self._fused_count) for part in parts), strict=True)
        padded = torch.cat([torch.cat(pieces, self.split_dim or 0) for pieces in pieces_by_projection])
        return padded[: self.shape[0]]

    @property
    def _fused_count(self) -> int:
        """A gated MLP's two projections are one tensor, and each rank has its share of both."""
        return 2 if ".linear_fc1." in self.name else 1


@dataclass(frozen=True, kw_only=True)
class LocalParameter:
    """This rank's part of one tensor of the model."""

    spec: ParameterSpec
    tensor: Any
    part: int
    """Which of the `parts` this is."""
    parts: int
    is_duplicate: bool
    """Whether another rank has the same values and answers for them. Data parallelism does not count here."""
    initial_values: Callable[[], Tensor]
    """Reads the whole tensor, as exact as the model's files have it."""

    def local_part(self, whole: Tensor) -> Tensor:
        """Cut this rank's part out of the whole tensor."""
        return self.spec.part(whole, self.part, self.parts)


def initialize_parameter(
    name: str, tensor: Any, initial_values: Callable[[], Tensor], *, is_tied: bool = False
) -> LocalParameter:
    """Fill a tensor with this rank's part, and mark it so that Megatron adds its gradient over the right ranks."""
    whole = initial_values()
    ranks = parallel_state.get_tensor_model_parallel_group()
    is_expert = ".experts." in name
    spec = ParameterSpec(name=name, shape=tuple(whole.shape), split_dim=None if is_expert else _split_dim(name))
    if spec.part_shape(ranks.size()) != list(tensor.shape):
        raise LongreinError(
            f"The model's files have {name} as {list(whole.shape)}, which does not fit its config.json."
        )
    is_split = spec.split_dim is not None
    is_replicated = not is_split and not is_expert
    tensor.allreduce = not is_expert
    tensor.sequence_parallel = is_replicated and name != _SCALAR_HEAD
    parameter = LocalParameter(
        spec=spec,
        tensor=tensor,
        part=ranks.rank() if is_split else 0,
        parts=ranks.size() if is_split else 1,
        is_duplicate=is_tied or (is_replicated and ranks.rank() > 0),
        initial_values=initial_values,
    )
    tensor.data.copy_(parameter.local_part(whole).bfloat16() if isinstance(tensor, torch.nn.Parameter) else whole)
    return parameter


def load_parameters(model: Any, bridge: Any, stored: StoredTensors) -> list[LocalParameter]:
    """Fill a stage from the model's files, and return its parameters."""

    def read(name: str) -> Tensor:
        if name == _SCALAR_HEAD:
            return stored[name] if name in stored.names else torch.zeros(1, bridge.config.hidden_size)
        whole: Tensor = bridge._weight_to_mcore_format(name, [stored[hf_name] for hf_name in hf_names(bridge, name)])
        return whole

    def load(local_name: str, tensor: Any) -> LocalParameter:
        is_tied = local_name == "output_layer.weight" and model.share_embeddings_and_output_weights
        name = _EMBEDDING if is_tied else _global_name(model, local_name)
        return initialize_parameter(name, tensor, functools.partial(read, name), is_tied=is_tied)

    for name, buffer in model.named_buffers():
        if name.endswith(".expert_bias"):  # A router's bias is loaded too, and never changes.
            load(name, buffer)
    return [load(name, tensor) for name, tensor in model.named_parameters()]


def hf_names(bridge: Any, name: str) -> list[str]:
    """Return the names of the Hugging Face tensors that one of Megatron's is made of."""
    names: list[str] = bridge._weight_name_mapping_mcore_to_hf(name)
    return names


def _split_dim(name: str) -> int | None:
    if _SPLIT_BY_ROWS.search(name):
        return 0
    if _SPLIT_BY_COLUMNS.search(name):
        return 1
    return None


def _global_name(model: Any, name: str) -> str:
    """Return mbridge's name for a stage's tensor.

    mbridge knows only Transformer Engine's names, in which a norm is part of the linear layer after it.
    """
    match = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)
    if match is None:
        return name
    layer = model.decoder.layers[int(match[1])]
    rest = match[2]
    if model.config.multi_latent_attention:
        rest = re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", rest)
    else:
        rest = rest.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    if not hasattr(layer.mlp, "router"):
        rest = rest.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    rest = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", rest)
    rest = re.sub(r"(?<=\.weight)\d+$", lambda expert: str(layer.mlp.local_expert_indices[int(expert[0])]), rest)
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"


class ParameterCatalog:
    """Which rank holds each part of some parameters. Every rank makes one, and takes part in each gathering."""

    def __init__(self, parameters: list[LocalParameter], bridge: Any) -> None:
        self._parameters = {parameter.spec: parameter for parameter in parameters}
        self._bridge = bridge
        held = [(parameter.spec, parameter.part) for parameter in parameters if not parameter.is_duplicate]
        held_by_rank = TorchCollectives().gather_everywhere(held, list[tuple[ParameterSpec, int]])
        self.holders: dict[ParameterSpec, dict[int, int]] = {}
        """For each parameter, the first rank that holds each of its parts."""
        for rank, parts in enumerate(held_by_rank):
            for spec, part in parts:
                self.holders.setdefault(spec, {}).setdefault(part, rank)

    def gather(
        self, values: Callable[[LocalParameter], Tensor], dtype: torch.dtype, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Gather the `values` of one parameter at a time on every rank, under Hugging Face's names."""
        for spec in sorted(self.holders, key=lambda spec: spec.name):
            holders = self.holders[spec]
            parts = []
            for _, rank in sorted(holders.items()):
                part = torch.empty(spec.part_shape(len(holders)), dtype=dtype, device=device)
                if rank == dist.get_rank():
                    part.copy_(values(self._parameters[spec]))
                dist.broadcast(part, rank)
                parts.append(part)
            if spec.has_hf_name:
                yield spec.name, parts[0]
            else:
                yield from zip(*self._bridge._weight_to_hf_format(spec.name, spec.joined(parts)), strict=True)
