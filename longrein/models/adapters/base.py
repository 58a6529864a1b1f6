"""The model adapter: all that the trainer must know about a family of transformers models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from longrein.config.plugins import find
from longrein.types.inputs import ModelInput

ENTRY_POINTS = "longrein.model_adapters"
"""The group of entry points in which an adapter is registered, under the `model_type` of a config.json."""

SplitStyle = Literal["colwise", "rowwise", "per_head"]
"""How tensor parallelism divides a module: by its outputs, by its inputs, or not at all, as each head uses it whole."""

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
_EXPERT_PROJECTIONS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj"}
_UNTRAINED_PARTS = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|mtp)\.")
_LAYER_NUMBER = re.compile(r"layers\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class ExpertRouter:
    """The module that chooses one layer's experts. Its `weight` has a row for each expert."""

    layer: int
    module: Any


class ModelAdapter:
    """One transformers model, with the knowledge of its family: inputs, positions, routers, LoRA and parallel plan.

    This class suits any decoder that is built as Llama is, with or without experts, such as Qwen3, Mixtral, DeepSeek-V3
    or gpt-oss. A family that differs overrides what it must in a subclass. The model may be on the meta device.
    """

    tensor_parallel_plan: ClassVar[Mapping[str, SplitStyle]] = {
        "q_proj": "colwise",
        "k_proj": "colwise",
        "v_proj": "colwise",
        "sinks": "colwise",
        "q_norm": "per_head",
        "k_norm": "per_head",
        "o_proj": "rowwise",
        "gate_proj": "colwise",
        "up_proj": "colwise",
        "down_proj": "rowwise",
    }
    """How each member of an attention or MLP block is divided. A block with any other member cannot be split.

    transformers' own `base_model_tp_plan` will not do: it has no experts, and for gpt-oss no layers at all.
    """

    lora_exclude_modules: ClassVar[str | None] = None
    """A pattern for the full names of modules that never take LoRA, as peft's `exclude_modules`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def check_input(self, model_input: ModelInput) -> None:
        """Refuse an input that the family cannot process. By default that is any input with media."""
        model_input.text_ids("The training backend")

    def position_ids(self, text_positions: Tensor) -> Tensor:
        """Return the model's `position_ids`, given each token's position in its own sequence as [1, tokens]."""
        return text_positions

    def routers(self) -> list[ExpertRouter]:
        """Return the routers whose choices can be counted, replayed and balanced. A dense model has none."""
        # Each mixture in transformers declares which class gives its router logits.
        recorder = getattr(self.model.get_decoder(), "can_record_outputs", {}).get("router_logits")
        router_class = getattr(recorder, "target_class", recorder)
        if not isinstance(router_class, type):
            return []
        name_ending = getattr(recorder, "layer_name", None) or ""
        routers = []
        for name, module in self.model.named_modules():
            layer = _LAYER_NUMBER.search(name)
            is_router = isinstance(module, router_class) and name.endswith(name_ending)
            if is_router and layer and isinstance(getattr(module, "weight", None), Tensor):
                routers.append(ExpertRouter(layer=int(layer[1]), module=module))
        return routers

    def lora_modules(self) -> set[str]:
        """Return the last names of the linear layers that can take LoRA. By default they all do."""
        return lora_linear_names(self.model)

    def is_untrained_part(self, tensor_name: str) -> bool:
        """Return whether a checkpoint's tensor lies outside the language model, as a vision tower's does."""
        return _UNTRAINED_PARTS.search(tensor_name) is not None


def lora_linear_names(model: Any) -> set[str]:
    """Return the last names of a model's linear layers, but for those of its head, routers and experts."""
    modules = model.base_model.named_modules()
    names = {name.rpartition(".")[2] for name, module in modules if isinstance(module, torch.nn.Linear)}
    if any(parameter.dim() == 3 and "experts" in name for name, parameter in model.named_parameters()):
        names -= _EXPERT_PROJECTIONS  # Under these names, peft would load the adapter onto the fused experts too.
    return names - _ROUTER_NAMES


def model_adapter_for(model: Any) -> ModelAdapter:
    """Wrap a model in the adapter that is registered for its `model_type`, or else in the plain one."""
    model_type = model.config.model_type
    if model_type not in entry_points(group=ENTRY_POINTS).names:
        return ModelAdapter(model)
    adapter_class: type[ModelAdapter] = find(ENTRY_POINTS, model_type)
    return adapter_class(model)
