"""A stage's tensors under names and shapes that no layout changes, and the way from and to Hugging Face's."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from longrein.trainer.backends.collectives import TorchCollectives
from longrein.trainer.backends.tensors import Stored
from longrein.types.errors import LongreinError

_EMBEDDING = "embedding.word_embeddings.weight"
_DIVIDED = (
    r"(word_embeddings|output_layer|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)",
    r"linear_(proj|fc2)\.weight",
)
"""By rows, and by columns."""


@dataclass(frozen=True)
class Shape:
    """A tensor of the model, and how the ranks that split a layer divide it."""

    name: str
    """mbridge's, with the layer and expert counted over the whole model. A tensor of our own has Hugging Face's."""
    whole: tuple[int, ...]
    """Without the rows that pad a vocabulary."""
    dim: int | None
    """Along which it is divided, if it is."""

    @property
    def ours(self) -> bool:
        return self.name.startswith(("model.", "score."))

    def part_shape(self, parts: int) -> list[int]:
        return [-(-size // parts) if dim == self.dim else size for dim, size in enumerate(self.whole)]

    def part(self, whole: Tensor, index: int, parts: int) -> Tensor:
        if self.dim is None:
            return whole
        if padding := -whole.shape[self.dim] % parts:
            whole = torch.cat([whole, whole.new_zeros(padding, *whole.shape[1:])])
        return torch.cat([half.chunk(parts, self.dim)[index] for half in whole.chunk(self._halves)])

    def joined(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        halves = zip(*(part.chunk(self._halves) for part in parts), strict=True)
        return torch.cat([torch.cat(each, self.dim or 0) for each in halves])[: self.whole[0]]

    @property
    def _halves(self) -> int:
        """A gated MLP's two projections are one tensor, and each rank has its share of both."""
        return 2 if ".linear_fc1." in self.name else 1


@dataclass(frozen=True)
class Slot:
    shape: Shape
    tensor: Any
    part: int
    parts: int
    copy: bool
    """Whether another rank has the same values and answers for them, besides those that only take other trees."""
    first_values: Callable[[], Tensor]
    """Of the whole, as exact as the model's files have them."""

    def own(self, whole: Tensor) -> Tensor:
        return self.shape.part(whole, self.part, self.parts)


def slot_of(name: str, tensor: Any, first_values: Callable[[], Tensor], *, copy: bool = False) -> Slot:
    """Fills the tensor, and marks it so that Megatron adds its gradient over the right ranks."""
    whole, ranks = first_values(), parallel_state.get_tensor_model_parallel_group()
    expert = ".experts." in name
    dim = None if expert else next((dim for dim, names in enumerate(_DIVIDED) if re.search(names, name)), None)
    shape = Shape(name, tuple(whole.shape), dim)
    if shape.part_shape(ranks.size()) != list(tensor.shape):
        raise LongreinError(
            f"The model's files have {name} as {list(whole.shape)}, which does not fit its config.json."
        )
    repeated = dim is None and not expert
    tensor.allreduce, tensor.sequence_parallel = not expert, repeated and name != "score.weight"
    part, parts = (0, 1) if dim is None else (ranks.rank(), ranks.size())
    slot = Slot(shape, tensor, part, parts, copy or (repeated and ranks.rank() > 0), first_values)
    tensor.data.copy_(slot.own(whole).bfloat16() if isinstance(tensor, torch.nn.Parameter) else whole)
    return slot


def load_slots(model: Any, bridge: Any, stored: Stored) -> list[Slot]:
    """Of the parameters. The routers' biases are loaded too, and never change."""

    def read(name: str) -> Tensor:
        if name == "score.weight":
            return stored[name] if name in stored.names else torch.zeros(1, bridge.config.hidden_size)
        whole: Tensor = bridge._weight_to_mcore_format(name, [stored[each] for each in source_names(bridge, name)])
        return whole

    slots, biases = [], [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(".expert_bias")]
    for local, tensor in (*model.named_parameters(), *biases):
        tied = local == "output_layer.weight" and model.share_embeddings_and_output_weights
        name = _EMBEDDING if tied else global_name(model, local)
        slots.append(slot_of(name, tensor, functools.partial(read, name), copy=tied))
    return slots[: len(slots) - len(biases)]


def source_names(bridge: Any, name: str) -> list[str]:
    names: list[str] = bridge._weight_name_mapping_mcore_to_hf(name)
    return names


def global_name(model: Any, name: str) -> str:
    """mbridge knows only Transformer Engine's names, in which a norm is part of the linear layer after it."""
    if not (found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
        return name
    layer, rest = model.decoder.layers[int(found[1])], found[2]
    if model.config.multi_latent_attention:
        rest = re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", rest)
    else:
        rest = rest.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    if not hasattr(layer.mlp, "router"):
        rest = rest.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    rest = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", rest)
    rest = re.sub(r"(?<=\.weight)\d+$", lambda own: str(layer.mlp.local_expert_indices[int(own[0])]), rest)
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"


class Catalogue:
    """Which rank has each part of each of some tensors. Every rank makes one, and takes part in each gathering."""

    def __init__(self, slots: list[Slot], bridge: Any) -> None:
        self._slots, self._bridge = {slot.shape: slot for slot in slots}, bridge
        held = [(slot.shape, slot.part) for slot in slots if not slot.copy]
        listed = TorchCollectives().gather_everywhere(held, list[tuple[Shape, int]])
        self.holders: dict[Shape, dict[int, int]] = {}
        for rank, own in enumerate(listed):
            for shape, part in own:
                self.holders.setdefault(shape, {}).setdefault(part, rank)

    def gathered(
        self, values: Callable[[Slot], Tensor], dtype: torch.dtype, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time, under Hugging Face's names."""
        for shape in sorted(self.holders, key=lambda shape: shape.name):
            parts = []
            for _, rank in sorted((holders := self.holders[shape]).items()):
                part = torch.empty(shape.part_shape(len(holders)), dtype=dtype, device=device)
                dist.broadcast(part.copy_(values(self._slots[shape])) if rank == dist.get_rank() else part, rank)
                parts.append(part)
            if shape.ours:
                yield shape.name, parts[0]
            else:
                yield from zip(*self._bridge._weight_to_hf_format(shape.name, shape.joined(parts)), strict=True)
