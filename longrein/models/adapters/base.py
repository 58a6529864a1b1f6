"""The model adapter: all that the trainer must know about a family of transformers models."""

import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, ClassVar

import torch
from torch import Tensor

from longrein.config.plugins import find
from longrein.models.files import UNTRAINED_PARTS
from longrein.types.inputs import ModelInput

ENTRY_POINTS = "longrein.model_adapters"
"""The group of entry points in which an adapter is registered, under the `model_type` of a config.json."""

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
_EXPERT_PROJECTIONS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj"}
_LAYER_NUMBER = re.compile(r"layers\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class ExpertRouter:
    """The module that chooses one layer's experts. Its `weight` has a row for each expert."""

    layer: int
    module: Any

    @property
    def expert_count(self) -> int:
        """The number of experts that it chooses among."""
        return len(self.module.weight)

    def logits(self, rows: Tensor) -> Tensor:
        """Return the fp32 score of each expert for each row of the router's input."""
        logits: Tensor = rows.float() @ self.module.weight.float().T
        bias = getattr(self.module, "bias", None)
        return logits if bias is None else logits + bias.float()


class ModelAdapter:
    """One transformers model, with the knowledge of its family: inputs, positions, routers, LoRA and parallel plan.

    This class suits any decoder that is built as Llama is, with or without experts, such as Qwen3, Mixtral, DeepSeek-V3
    or gpt-oss. A family that differs overrides what it must in a subclass. The model may be on the meta device.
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
            if layer and isinstance(module, router_class) and name.endswith(name_ending):
                routers.append(self.router_of(int(layer[1]), module))
        return [router for router in routers if router is not None]

    def router_of(self, layer: int, module: Any) -> ExpertRouter | None:
        """Describe a layer's router, or return None if it is not one matrix with a row for each expert."""
        has_matrix = isinstance(getattr(module, "weight", None), Tensor)
        return ExpertRouter(layer=layer, module=module) if has_matrix else None

    def experts(self) -> list[Any]:
        """Return the module that holds each layer's experts, if it has transformers' usual form.

        That takes the tokens, their chosen experts and the choices' weights. Its tensors have a row for each expert.
        """
        modules = [module for module in self.model.get_decoder().modules() if hasattr(module, "_is_expert_parallel")]
        return [module for module in modules if {len(tensor) for tensor in module.parameters()} == {module.num_experts}]

    def tensor_parallel_plan(self) -> dict[str, str]:
        """Return how to split the members of the layers, in the form of transformers' `base_model_tp_plan`."""
        return dict(self.model.config.get_text_config().base_model_tp_plan or {})

    def lora_modules(self) -> set[str]:
        """Return the last names of the linear layers that can take LoRA. By default they all do."""
        return lora_linear_names(self.model)

    def is_untrained_part(self, tensor_name: str) -> bool:
        """Return whether a checkpoint's tensor is one that text never reaches, such as a vision tower's."""
        return UNTRAINED_PARTS.search(tensor_name) is not None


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
