"""Tensor and sequence parallelism (arXiv:2205.05198) on transformers' own layers.

A rank builds each layer from a config with its share of the heads and of the MLPs' width. Between the blocks it has
one run of the nodes. It gathers all nodes as they enter a block, and the ranks' outputs are added and divided again.
"""

import copy
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor

_SPLIT_SIZES = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
_LAST_PROJECTIONS = ("o_proj", "out_proj", "down_proj")


def split_layer(layer: Any, number: int, text_config: Any) -> Any:
    """Return this rank's share of a decoder layer that is on the meta device. Its router and experts stay whole."""
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    if ranks == 1:
        return layer
    with torch.device("meta"):
        share = type(layer)(_share_of_config(text_config, ranks), number).eval()
    for name in ("experts", "gate", "router"):
        if hasattr(layer.mlp, name):
            setattr(share.mlp, name, getattr(layer.mlp, name))
    for block in share.modules():
        for name in _LAST_PROJECTIONS:
            projection = getattr(block, name, None)
            if isinstance(projection, torch.nn.Linear):
                block.register_forward_pre_hook(_gather_input, with_kwargs=True)
                block.register_forward_hook(_scatter_output)
                _add_bias_once(projection)
    return share


def split_vocabulary(module: Any) -> None:
    """Leave an embedding or a head, which is on the meta device, with this rank's rows. The last rank's are padded."""
    rows, width = module.weight.shape
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    module.weight = torch.nn.Parameter(module.weight.new_empty((rows + ranks - 1) // ranks, width))


def embed(embedding: Any, tokens: Tensor) -> Tensor:
    """Look up all of the `tokens` in an embedding that is split, and return this rank's run of them."""
    row_count = len(embedding.weight)
    first_token = parallel_state.get_tensor_model_parallel_rank() * row_count
    padding_row = None  # transformers never trains the embedding of the padding token.
    if embedding.padding_idx is not None and 0 <= embedding.padding_idx - first_token < row_count:
        padding_row = embedding.padding_idx - first_token
    rows = tokens - first_token
    is_local = (rows >= 0) & (rows < row_count)
    embedded = torch.nn.functional.embedding(rows.where(is_local, 0), embedding.weight, padding_row)
    run: Tensor = reduce_scatter_to_sequence_parallel_region(embedded.where(is_local[:, None], 0))
    return run


def _share_of_config(text_config: Any, ranks: int) -> Any:
    config = copy.deepcopy(text_config)
    if getattr(config, "head_dim", None) is None:  # Or it would be worked out from the smaller number of heads.
        config.head_dim = config.hidden_size // config.num_attention_heads
    for key in _SPLIT_SIZES:
        if vars(text_config).get(key):
            setattr(config, key, getattr(text_config, key) // ranks)
    return config


def _gather_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (_along_nodes(gather_from_sequence_parallel_region, args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _along_nodes(gather_from_sequence_parallel_region, kwargs["hidden_states"])}


def _scatter_output(_: Any, __: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _along_nodes(reduce_scatter_to_sequence_parallel_region, output[0]), *output[1:]
    return _along_nodes(reduce_scatter_to_sequence_parallel_region, output)


def _along_nodes(collective: Any, hidden: Tensor) -> Tensor:
    """Apply one of Megatron's collectives to [nodes, width] or [1, nodes, width]."""
    rows: Tensor = collective(hidden.flatten(0, -2))
    return rows.view(*hidden.shape[:-2], *rows.shape)


def _add_bias_once(projection: Any) -> None:
    """Let only the first rank add the bias of a projection whose outputs the ranks add up."""
    if projection.bias is not None and parallel_state.get_tensor_model_parallel_rank() > 0:
        projection.forward = lambda inputs: torch.nn.functional.linear(inputs, projection.weight)
