"""Low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from longrein.trainer.backends.base import Head
from longrein.trainer.config import Lora
from longrein.types.errors import LongreinError, suggest

_ROUTERS = {"gate", "router", "shared_expert_gate"}
_EXPERTS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj"}
_GEMMA_ROUTER = "proj"
_TOWERS = r".*\.(vision|audio)_tower\..*"


def adaptable_modules(model: Any) -> set[str]:
    """The last names of the linear layers that an adapter has by default."""
    linear = [name for name, module in model.base_model.named_modules() if isinstance(module, torch.nn.Linear)]
    known = {name.rpartition(".")[2] for name in linear} - _ROUTERS
    if any(parameter.dim() == 3 and "experts" in name for name, parameter in model.named_parameters()):
        known -= _EXPERTS  # By these names peft would adapt the fused experts too, in a form that is its own.
    return known


def settings_of(config: Lora, usual: set[str], *others: str) -> dict[str, Any]:
    """As peft takes them. The config may choose among the `usual` modules and the `others`."""
    for name in config.modules or ():
        if name not in (known := [*usual, *others]):
            raise LongreinError(f"trainer.lora.modules cannot have {name!r} in this model. {suggest(name, known)}")
    return {"r": config.rank, "lora_alpha": config.alpha, "target_modules": sorted(config.modules or usual)}


def add_adapter(model: Any, config: Lora, head: Head) -> dict[str, Any]:
    """Freezes all else but a scalar head, and gives the adapter's `adapter_config.json`."""
    import peft

    if _wraps_linear_layers(model):
        # peft chooses layers by their last names, and would refuse the towers' wrappers, which are named as text's are.
        text_modules = adaptable_modules(model.get_decoder()) - {_GEMMA_ROUTER}
        settings = settings_of(config, text_modules)
        settings["exclude_modules"] = _TOWERS
    else:
        settings = settings_of(config, adaptable_modules(model))
    peft.inject_adapter_in_model(peft.LoraConfig(**settings), model)
    if head == "scalar":
        model.score.requires_grad_(True)
        return {"peft_type": "LORA", "task_type": "SEQ_CLS", "modules_to_save": ["score"], **settings}
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **settings}


def _wraps_linear_layers(model: Any) -> bool:
    """Whether the model has towers like Gemma 4's, in which `q_proj` is a module around a linear layer."""
    return any(name.endswith(".q_proj.linear") for name, _ in model.named_modules())


def saved_name(name: str) -> str:
    """A parameter's name in peft's files."""
    return f"base_model.model.{name.replace('.default.', '.')}"


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    # peft's own switch also changes which parameters need gradients, and FSDP has read that once and for all.
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
