"""The sparse attention of DeepSeek-V3.2 and GLM-5 (arXiv:2512.02556), on a tree.

An indexer scores a node's ancestors, and the node attends to the best of them. transformers keeps a score for every
pair of tokens and every head of the indexer. Here a few nodes are scored at a time, and one bit is kept for a pair.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave

from longrein.trainer.backends.torch_common.attention import NO_WINDOW, TreeAttention, packed_bits

SPARSE_LAYER_TYPES = {"indexed_attention"}
"""What a config's `layer_types` calls these layers."""
_INDEXER_ROTATIONS = {
    "DeepseekV32Attention": apply_rotary_pos_emb,
    "GlmMoeDsaAttention": apply_rotary_pos_emb_interleave,
}
"""For the name of each class of attention, how its indexer applies the rotary positions."""
_QUERIES_AT_ONCE = 64


def use_sparse_tree_attention(model: Any) -> None:
    """Make a model's layers of sparse attention, if it has any, take a `TreeAttention` as their `tree`."""
    for module in model.modules():
        if type(module).__name__ in _INDEXER_ROTATIONS:
            module.forward = partial(_forward, module)


def _forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    tree: TreeAttention,
    prev_topk_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Any, ...]:
    """Run latent attention over the selected keys. A layer of GLM-5 that has no indexer takes an earlier selection."""
    latent_query = module.q_a_layernorm(module.q_a_proj(hidden_states))
    query = module.q_b_proj(latent_query).unflatten(2, (-1, module.qk_head_dim)).transpose(1, 2)
    plain_query, rotary_query = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], 3)
    compressed = module.kv_a_proj_with_mqa(hidden_states)[:, None]
    latent_key, rotary_key = compressed.split([module.kv_lora_rank, module.qk_rope_head_dim], 3)
    rotary_query, rotary_key = apply_rotary_pos_emb_interleave(rotary_query, rotary_key, *position_embeddings)
    query = torch.cat([plain_query, rotary_query], 3)
    key, value = module.expand_kv(module.kv_a_layernorm(latent_key), rotary_key)

    selected = prev_topk_indices
    if module.indexer is not None:
        selected = _select(module, hidden_states, latent_query, position_embeddings, tree)
    attended = tree(query, key, value, window=NO_WINDOW, scale=module.scaling, selected=selected)
    output = module.o_proj(attended.transpose(1, 2).flatten(2))
    hands_selection_on = hasattr(module, "skip_topk")
    return (output, None, selected) if hands_selection_on else (output, None)


@torch.no_grad()
def _select(
    module: Any, hidden: Tensor, latent_query: Tensor, position_embeddings: tuple[Tensor, Tensor], tree: TreeAttention
) -> Tensor:
    """Return the keys that each of the tree's nodes attends to, as the `packed_bits` of [nodes, nodes]."""
    indexer = module.indexer
    query = indexer.wq_b(latent_query).unflatten(2, (indexer.n_heads, indexer.head_dim))
    key = indexer.k_norm(indexer.wk(hidden))[:, :, None]
    width = indexer.qk_rope_head_dim
    rotate = _INDEXER_ROTATIONS[type(module).__name__]
    rotary_query, rotary_key = rotate(query[..., :width], key[..., :width], *position_embeddings, unsqueeze_dim=2)
    queries = torch.cat([rotary_query, query[..., width:]], 3)[0]  # [nodes, heads, width]
    keys = tree.for_all_nodes(torch.cat([rotary_key, key[..., width:]], 3)[0, :, 0]).float()
    head_weights = indexer.weights_proj(hidden)[0].float() * indexer.n_heads**-0.5

    rows = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        run = slice(start, min(start + _QUERIES_AT_ONCE, len(queries)))
        ancestors = tree.ancestors(run)  # [queries, the nodes up to the last of them]
        head_scores = (queries[run].float() @ keys[: ancestors.shape[1]].T * indexer.softmax_scale).relu_()
        scores = (head_weights[run, None] @ head_scores)[:, 0].masked_fill_(~ancestors, -torch.inf)
        best = scores.topk(min(indexer.index_topk, scores.shape[1]), sorted=False).indices
        rows.append(packed_bits(ancestors.new_zeros(len(best), len(keys)).scatter_(1, best, value=True)))
    return tree.for_all_nodes(torch.cat(rows))
