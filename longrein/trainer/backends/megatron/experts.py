"""Expert parallelism: megatron-core sends each token to its experts' ranks, which run them in grouped products."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


def split_experts(experts: Any, megatron_config: Any) -> None:
    """Leave transformers' module of a layer's experts, which is on the meta device, with only this rank's."""
    group = parallel_state.get_expert_model_parallel_group()
    count = megatron_config.num_moe_experts // group.size()
    for name, stack in list(experts.named_parameters(recurse=False)):
        setattr(experts, name, torch.nn.Parameter(stack.new_empty(count, *stack.shape[1:])))
    numbers = list(range(group.rank() * count, (group.rank() + 1) * count))
    dispatcher = MoEAlltoAllTokenDispatcher(count, numbers, megatron_config, get_default_pg_collection())

    def forward(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Add up each token's experts. `hidden` is [tokens, width], and the others are [tokens, chosen]."""
        all_weights = weights.new_zeros(len(hidden), megatron_config.num_moe_experts).scatter(1, chosen, weights)
        is_chosen = torch.zeros_like(all_weights, dtype=torch.bool).scatter(1, chosen, value=True)
        sent = dispatcher.dispatch_preprocess(hidden, is_chosen, all_weights.float())
        dispatcher.probs = None  # It would keep a recomputed layer's activations alive, and is not read again.
        inputs, token_counts, token_weights = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sent))
        outputs = _run_experts(experts, inputs, token_counts.to(inputs.device, non_blocking=True), token_weights)
        returned = dispatcher.token_combine(dispatcher.combine_preprocess(outputs))
        total: Tensor = dispatcher.combine_postprocess(returned)
        return total

    experts.forward = forward


def _run_experts(experts: Any, inputs: Tensor, token_counts: Tensor, token_weights: Tensor) -> Tensor:
    """Run this rank's experts on tokens that are sorted by expert, and weigh each token's output."""
    ends = token_counts.cumsum(0, dtype=torch.int32)

    def project(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.nn.functional.grouped_mm(rows, stack if experts.is_transposed else stack.mT, offs=ends)

    def for_each_token(biases: Tensor) -> Tensor:
        # In fp32, since the gradient of a bias is a sum over thousands of tokens.
        return biases.float().repeat_interleave(token_counts, 0, output_size=len(inputs))

    gate_and_up = project(inputs, experts.gate_up_proj)
    if experts.has_bias:
        gate_and_up = gate_and_up + for_each_token(experts.gate_up_proj_bias).to(inputs.dtype)
    # The narrow activations are weighed, so that the backward pass need not keep the wide outputs.
    weighed = experts._apply_gate(gate_and_up) * token_weights[:, None]
    outputs = project(weighed.to(inputs.dtype), experts.down_proj)
    if experts.has_bias:
        outputs = outputs + (for_each_token(experts.down_proj_bias) * token_weights[:, None]).to(inputs.dtype)
    return outputs
