"""The model adapter for Llama 4."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.integrations.moe import grouped_mm_experts_forward, use_experts_implementation

from longrein.models.adapters.base import ModelAdapter


class Llama4Adapter(ModelAdapter):
    """The language model of Llama 4, which this adapter changes in place to be built as the other mixtures are.

    In transformers, every expert computes every token, and the results that were not chosen are zero. That is 128
    times the work for Maverick, and leaves nothing for expert parallelism to divide.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.base_model_prefix = "model"  # Its own names no member, so `base_model` would be the whole model.
        for layer in model.model.layers:
            if layer.is_moe_layer:
                mixture = layer.feed_forward
                mixture.experts = _RoutedExperts(model.config, mixture.experts)
                mixture.forward = partial(_mix, mixture)


@use_experts_implementation(is_transposed=True)
class _RoutedExperts(torch.nn.Module):
    """A layer's experts behind transformers' usual interface, in which each computes only the tokens that chose it."""

    def __init__(self, config: Any, experts: Any) -> None:
        super().__init__()
        self.num_experts = experts.num_experts
        self.gate_up_proj = experts.gate_up_proj
        self.down_proj = experts.down_proj
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        output: Tensor = grouped_mm_experts_forward(self, hidden, chosen, weights)
        return output


def _mix(mixture: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Compute a layer's mixture. Llama 4 weights what goes into an expert, where others weight what comes out."""
    rows = hidden.flatten(0, -2)
    scores, logits = mixture.router(rows)
    weights, chosen = scores.topk(mixture.top_k)
    inputs = (rows[:, None] * weights[..., None]).flatten(0, 1)
    outputs = mixture.experts(inputs, chosen.view(-1, 1), torch.ones_like(inputs[:, :1]))
    return mixture.shared_expert(rows) + outputs.view(len(rows), mixture.top_k, -1).sum(1), logits
