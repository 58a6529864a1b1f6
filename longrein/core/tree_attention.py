"""Running a transformers model over a tree of tokens, as the built-in engine and the trainer both do."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from longrein.core.errors import LongreinError


def load_model(folder: Path, dtype: torch.dtype) -> Any:
    logging.disable_progress_bar()
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LongreinError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # sdpa has no soft cap.
    return model.eval()  # Dropout would make the trainer's logprobs differ from the engine's.


def check_tree_attention(model: Any) -> None:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        raise LongreinError(
            f"This model has {', '.join(sorted(other))} layers, which cannot take a tree attention mask. "
            "The built-in engine and the trainer need full or sliding-window attention in every layer."
        )


def tree_mask(
    model: Any,
    ancestors: torch.Tensor,  # [queries, keys] bool: the key is the query or comes before it on its branch
    query_positions: torch.Tensor,  # [queries]
    key_positions: torch.Tensor,  # [keys]
    dtype: torch.dtype,
) -> torch.Tensor | dict[str, torch.Tensor]:
    """The model's `attention_mask` argument, with its sliding window applied along each branch."""

    def additive(allowed: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
        return mask.masked_fill_(~allowed, torch.finfo(dtype).min)[None, None]

    config = model.config.get_text_config()
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if not window or (kinds and "sliding_attention" not in kinds):
        return additive(ancestors)
    sliding = additive(ancestors & (query_positions[:, None] - key_positions[None, :] < window))
    return {"full_attention": additive(ancestors), "sliding_attention": sliding} if kinds else sliding
