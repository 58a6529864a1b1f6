"""Choosing the transformers class and config for a model's folder. Code in the folder is never run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from longrein.models.files import ModelFiles
from longrein.models.kimi import with_standard_model_type
from longrein.types.errors import LongreinError

_LOADED_WITH_TOWERS = ("mistral3", "qwen3_vl")
"""The models that take images and have no class for text alone, but whose text computes as a language model's."""
_UNDER_LANGUAGE_MODEL = ("deepseek_v3", "llama4_text")
"""The language models whose tensors are named `language_model.*` in Kimi K2.5's and Llama 4's checkpoints."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What transformers builds a model from."""

    auto_class: Any
    config: Any


def read_config(folder: Path) -> Any:
    """Return transformers' config for a model. For Kimi K2 and K2.5 it is that of their DeepSeek-V3 language model."""
    stored = with_standard_model_type(ModelFiles(folder).read_json("config.json"))
    if stored.get("model_type") == "kimi_k25":
        stored = stored["text_config"]
    model_type = stored.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise LongreinError(
            f"transformers {transformers.__version__} does not know the model_type {model_type!r} of {folder}, and a "
            "model's own code is never run. Upgrade transformers, or use another model."
        )
    try:
        if model_type == "deepseek_v3":
            return transformers.DeepseekV3Config.from_dict(stored, name_or_path=str(folder))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The errors of transformers' validators share no base class.
        cause = " ".join(str(error).split())
        raise LongreinError(f"{folder / 'config.json'} is not the config of a {model_type}: {cause}") from error


def architecture_of(folder: Path, *, scalar: bool) -> Architecture:
    """Choose how to build a model, or refuse it. With `scalar`, its head gives one number."""
    config = read_config(folder)
    auto_class: Any = transformers.AutoModelForCausalLM
    if scalar:
        config.num_labels = 1
        auto_class = transformers.AutoModelForSequenceClassification
    elif config.model_type in _LOADED_WITH_TOWERS:
        auto_class = transformers.AutoModelForImageTextToText
    if type(config) not in auto_class._model_mapping:
        purpose = "a critic or a reward model" if scalar else "a language model"
        raise LongreinError(
            f"transformers has no class that makes {purpose} of {folder}, a {config.model_type}. Use another model."
        )
    _register_prefixes()
    return Architecture(auto_class=auto_class, config=config)


def forget_prefix(model: Any) -> None:
    """Have a language model that was loaded alone save its tensors under the names that its own config implies."""
    from transformers.core_model_loading import PrefixChange

    if model.config.model_type in _UNDER_LANGUAGE_MODEL:
        model._weight_conversions = [used for used in model._weight_conversions if not isinstance(used, PrefixChange)]


def _register_prefixes() -> None:
    """Have transformers drop `language_model.` from a tensor's name as it loads, and put it back as it saves."""
    from transformers.conversion_mapping import (  # It imports torch, which `read_config` does without.
        USER_REGISTERED_MAPPINGS,
        get_checkpoint_conversion_mapping,
        register_checkpoint_conversion_mapping,
    )
    from transformers.core_model_loading import PrefixChange

    for model_type in _UNDER_LANGUAGE_MODEL:
        if model_type not in USER_REGISTERED_MAPPINGS:
            known = get_checkpoint_conversion_mapping(model_type) or []
            conversions = [PrefixChange(prefix_to_remove="language_model"), *known]
            register_checkpoint_conversion_mapping(model_type, conversions, overwrite=True)
