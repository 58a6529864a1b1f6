"""Where a checkpoint of format 1 has each of the model's tensors. It has the names and forms of Megatron's layers."""

import re
from collections.abc import Container
from typing import Any

from torch import Tensor

_RENAMINGS = {
    r"^model\.embed_tokens\.": ["embedding.word_embeddings."],
    r"^lm_head\.": ["output_layer."],
    r"^model\.norm\.": ["decoder.final_layernorm."],
    r"input_layernorm\.": ["input_layernorm.", "self_attention.linear_qkv.layer_norm_"],
    r"post_attention_layernorm\.": ["pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"],
    r"self_attn\.[qkv]_proj\.": ["self_attention.linear_qkv.", "self_attention.linear_q_proj."],
    r"self_attn\.o_proj\.": ["self_attention.linear_proj."],
    r"self_attn\.([qk])_norm\.": [r"self_attention.\1_layernorm."],
    r"self_attn\.(q|kv)_a_proj\w*\.": [r"self_attention.linear_\1_down_proj."],
    r"self_attn\.(q|kv)_a_layernorm\.": [r"self_attention.linear_\1_up_proj.layer_norm_"],
    r"self_attn\.(q|kv)_b_proj\.": [r"self_attention.linear_\1_up_proj."],
    r"mlp\.gate\.": ["mlp.router."],
    r"mlp\.(gate|up)_proj\.": ["mlp.linear_fc1."],
    r"mlp\.down_proj\.": ["mlp.linear_fc2."],
    r"shared_expert_gate\.": ["shared_experts.gate_"],
    r"shared_experts?\.(gate|up)_proj\.": ["shared_experts.linear_fc1."],
    r"shared_experts?\.down_proj\.": ["shared_experts.linear_fc2."],
    r"\.experts\.gate_up_proj$": [".experts.linear_fc1.weight{expert}"],
    r"\.experts\.down_proj$": [".experts.linear_fc2.weight{expert}"],
}
"""For each pattern in a name of transformers', what may stand in its place."""


def stored_name(name: str, stored_names: Container[str], expert: int) -> str:
    """Return the name of what holds a tensor, or one expert of a stack. An adapter and a scalar head have their own."""
    for pattern, replacements in _RENAMINGS.items():
        for replacement in replacements:
            renamed = re.sub(pattern, replacement.format(expert=expert), name).replace(
                "model.layers.", "decoder.layers."
            )
            if renamed in stored_names:
                return renamed
    return name


def unfuse(name: str, holder: str, elements: Tensor, parts: int, text_config: Any) -> Tensor:
    """Take a tensor's elements out of one of the `parts` of `holder`, in which it may be fused with others."""
    projection = name.split(".")[-2]
    if re.search(r"\.linear_qkv\.(weight|bias)", holder):
        # Each key head's queries come first, then its key, and then its value.
        queries_per_key = text_config.num_attention_heads // text_config.num_key_value_heads
        heads = elements.view(text_config.num_key_value_heads // parts, queries_per_key + 2, -1)
        projections = heads.split_with_sizes([queries_per_key, 1, 1], 1)
        return projections[["q_proj", "k_proj", "v_proj"].index(projection)].ravel()
    if holder.endswith(".linear_fc1.weight"):
        return elements.chunk(2)[["gate_proj", "up_proj"].index(projection)]
    return elements
