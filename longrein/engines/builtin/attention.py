"""The built-in engine's attention on a CPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

_NAME = "longrein_grouped"


def use_grouped_attention(model: Any, device: torch.device) -> None:
    """On a CPU, take the place of sdpa, for which transformers copies all the cached keys for each query head."""
    if device.type == "cpu" and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(_NAME)


def _attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend in fp32, with all the query heads that share a key head as the rows of one matrix.

    The tensors are [1, heads, tokens, width], and the additive mask is [1, 1, queries, keys].
    """
    _, heads, query_count, width = query.shape
    scale = kwargs.get("scaling") or width**-0.5
    queries = (query.float() * scale).reshape(key.shape[1], -1, width)
    scores = queries @ key[0].float().mT
    scores.view(heads, query_count, -1).add_(attention_mask[0].float())
    output = scores.softmax(-1) @ value[0].float()
    return output.view(1, heads, query_count, -1).transpose(1, 2).to(query.dtype).contiguous(), None


AttentionInterface.register(_NAME, _attention)
