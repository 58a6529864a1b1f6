"""Running a transformers model over a tree of tokens, as the built-in engine and the trainer both do."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import logging

from longrein.models.architectures import architecture_of
from longrein.models.files import ModelFiles
from longrein.models.quantization.checkpoint import QuantizedCheckpoint
from longrein.models.quantization.formats import format_of
from longrein.models.recurrence.layers import recurrent_layers
from longrein.types.errors import LongreinError

SCALAR_HEAD = "score.weight"
"""The tensor by which a critic or a reward model gives one number for each token."""
_TOKENWISE_LAYER_TYPES = {"mlp", "moe"}
"""The values of `layer_types` for layers that take each token alone, as some of Nemotron-H's do."""


def load_model(folder: Path, dtype: torch.dtype | str, *, scalar: bool = False) -> Any:
    """Load a model. With `scalar`, its head gives one number, and starts at zero unless the folder has such a head.

    An FP8 or INT4 model gets the bf16 values that its codes stand for, on any device and with no other library.
    """
    logging.disable_progress_bar()
    if format_of(ModelFiles(folder)):
        model, report = _load_dequantized(folder, dtype, scalar=scalar)
    else:
        architecture = architecture_of(folder, scalar=scalar)
        model, report = architecture.auto_class.from_pretrained(
            folder, config=architecture.config, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    if scalar and SCALAR_HEAD in report["missing_keys"]:
        torch.nn.init.zeros_(model.score.weight)
    missing = sorted(set(report["missing_keys"]) - {SCALAR_HEAD})
    if missing:
        raise LongreinError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    return _exact(model)


def _load_dequantized(folder: Path, dtype: torch.dtype | str, *, scalar: bool) -> tuple[Any, dict[str, Any]]:
    empty = empty_model(folder, scalar=scalar)
    for config in (empty.config, empty.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    weights = dict(QuantizedCheckpoint(ModelFiles(folder)).weights())
    model, report = type(empty).from_pretrained(
        None, config=empty.config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model, report


def empty_model(folder: Path, dtype: torch.dtype | None = None, *, scalar: bool = False) -> Any:
    """Build the same model as `load_model` does, on the meta device. By default it has the dtype of its config."""
    architecture = architecture_of(folder, scalar=scalar)
    config = architecture.config
    try:
        with torch.device("meta"):
            model = architecture.auto_class.from_config(config, dtype=dtype or config.dtype, trust_remote_code=False)
    except Exception as error:  # A model may want another library, or fail in any way on sizes that do not agree.
        cause = " ".join(str(error).split())
        raise LongreinError(f"transformers cannot build {folder}, a {config.model_type}: {cause}") from error
    return _exact(model)


def _exact(model: Any) -> Any:
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # sdpa has no soft cap.
    return model.eval()  # Dropout would make the trainer's logprobs differ from the engine's.


def tree_unsupported_reason(model: Any, own_layer_types: Collection[str] = ()) -> str | None:
    """Explain why the model cannot take a tree of tokens, if it cannot.

    `own_layer_types` are the values of `layer_types` for which the caller has a forward method that takes one.
    """
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    other = kinds - {"full_attention", "sliding_attention", *_TOKENWISE_LAYER_TYPES, *own_layer_types}
    is_known_hybrid = bool(recurrent_layers(model))
    if is_known_hybrid:
        other.discard("linear_attention")
    if other:
        return f"This model has {', '.join(sorted(other))} layers, which take no tree mask"
    if getattr(model.config, "attn_temperature_tuning", False):  # Llama 4 counts nodes for it, and not positions.
        return f"{type(model).__name__} scales its queries in a way that takes no tree mask"
    if not (model._supports_attention_backend or is_known_hybrid):
        return f"{type(model).__name__} takes no tree mask"
    return None


def token_mixing_layers(config: Any) -> int:
    """Return how many layers pass anything between tokens, by attention or by a recurrence."""
    kinds = getattr(config, "layer_types", None) or ()
    layers: int = config.num_hidden_layers
    return layers - sum(kind in _TOKENWISE_LAYER_TYPES for kind in kinds)


def window_of(config: Any, layer: int) -> int | None:
    """Return the size of a layer's sliding window, or None if the layer attends to everything before."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


def tree_mask(
    model: Any,
    ancestors: torch.Tensor,  # [queries, keys] bool: the key is the query or comes before it on its branch
    query_positions: torch.Tensor,  # [queries]
    key_positions: torch.Tensor,  # [keys]
    dtype: torch.dtype,
) -> torch.Tensor | dict[str, torch.Tensor]:
    """Make the model's `attention_mask` argument, with its sliding window applied along each branch."""

    def additive(allowed: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
        return mask.masked_fill_(~allowed, torch.finfo(dtype).min)[None, None]

    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not window or (kinds and "sliding_attention" not in kinds):
        return additive(ancestors)
    sliding = additive(ancestors & (query_positions[:, None] - key_positions[None, :] < window))
    return {"full_attention": additive(ancestors), "sliding_attention": sliding} if kinds else sliding
