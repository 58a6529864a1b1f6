"""Turning `[trainer.lora]` into peft's `adapter_config.json` for one model."""

from collections.abc import Collection
from typing import Any

from longrein.models.adapters.base import ModelAdapter
from longrein.trainer.backends.base import Head
from longrein.trainer.config import Lora
from longrein.types.errors import LongreinError, suggest


def adapter_config_for(
    family: ModelAdapter, lora: Lora, head: Head, *, optional_modules: Collection[str] = ()
) -> dict[str, Any]:
    """Return the adapter's config. `optional_modules` are those that it adapts only if `lora.modules` names them."""
    default_modules = family.lora_modules()
    known = [*default_modules, *optional_modules]
    for name in lora.modules or ():
        if name not in known:
            raise LongreinError(f"trainer.lora.modules cannot have {name!r} in this model. {suggest(name, known)}")
    modules = sorted(lora.modules or default_modules)
    if not modules:
        raise LongreinError(f"{type(family.model).__name__} has no linear layer to adapt. Remove [trainer.lora].")

    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    if head == "scalar":
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    config |= {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": modules}
    if family.lora_exclude_modules is not None:
        config["exclude_modules"] = family.lora_exclude_modules
    return config
