"""Tree attention in plain torch, for a device that cannot run flex attention.

The nodes are taken in short runs, and each run attends only to the keys that one of its nodes may see. The backward
pass computes a run's scores again, so memory grows in step with the nodes and not with their square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class QueryRun:
    """Some neighboring nodes, and what they attend to."""

    nodes: slice
    keys: Tensor
    """The nodes that any of them may see."""
    make_mask: Callable[[], Tensor]
    """Gives the additive mask, as [nodes, keys]."""


def attend_by_runs(
    query: Tensor, key: Tensor, value: Tensor, runs: Sequence[QueryRun], *, scale: float, cap: float, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Attend with tensors of the shape [1, heads, nodes, width]. `cap` is a soft cap on the scores, unless it is 0.

    With `with_lse`, the second result is the logsumexp of each query's scores, as [1, heads, nodes] in fp32.
    """
    output, lse = _RunAttention.apply(query, key, value, runs, scale, cap, with_lse)
    return output, lse


class _RunAttention(torch.autograd.Function):
    """Computes in fp32, with all the query heads that share a key head as the rows of one matrix.

    In the backward pass, `d_x` is the loss's derivative by `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        runs: Sequence[QueryRun],
        scale: float,
        cap: float,
        with_lse: bool,
    ) -> Any:
        key_heads = key.shape[1]
        queries = _by_key_head(query, key_heads) * scale
        keys = _in_fp32(key)
        values = _in_fp32(value)
        output = queries.new_empty(*queries.shape[:-1], value.shape[-1])
        lse = queries.new_empty(queries.shape[:-1])
        for run in runs:
            scores = _capped(queries[:, run.nodes].flatten(1, 2) @ keys.index_select(1, run.keys).mT, cap)
            _add_mask(scores, run)
            if with_lse:
                lse[:, run.nodes].flatten(1, 2).copy_(scores.logsumexp(-1))
            output[:, run.nodes].flatten(1, 2).copy_(scores.softmax(-1) @ values.index_select(1, run.keys))
        ctx.save_for_backward(query, key, value)
        ctx.runs = runs
        ctx.scale = scale
        ctx.cap = cap
        return _by_query_head(output, query.dtype), _by_query_head(lse, lse.dtype) if with_lse else None

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        key_heads = key.shape[1]
        queries = _by_key_head(query, key_heads) * ctx.scale
        keys = _in_fp32(key)
        values = _in_fp32(value)
        d_output = _by_key_head(d_output, key_heads)
        if d_lse is not None:
            d_lse = _by_key_head(d_lse[..., None], key_heads)
        d_queries = torch.empty_like(queries)
        d_keys = torch.zeros_like(keys)
        d_values = torch.zeros_like(values)
        for run in ctx.runs:
            run_queries = queries[:, run.nodes].flatten(1, 2)
            run_keys = keys.index_select(1, run.keys)
            scores = _capped(run_queries @ run_keys.mT, ctx.cap)
            cap_slopes = 1 - (scores / ctx.cap).square() if ctx.cap else None
            _add_mask(scores, run)
            weights = scores.softmax(-1)

            d_run_output = d_output[:, run.nodes].flatten(1, 2)
            d_values.index_add_(1, run.keys, weights.mT @ d_run_output)
            d_weights = d_run_output @ values.index_select(1, run.keys).mT
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if d_lse is not None:
                d_scores.addcmul_(weights, d_lse[:, run.nodes].flatten(1, 2))
            if cap_slopes is not None:
                d_scores.mul_(cap_slopes)
            d_queries[:, run.nodes].flatten(1, 2).copy_(d_scores @ run_keys)
            d_keys.index_add_(1, run.keys, d_scores.mT @ run_queries)
        d_query = _by_query_head(d_queries.mul_(ctx.scale), query.dtype)
        return d_query, d_keys[None].to(key.dtype), d_values[None].to(value.dtype), None, None, None, None


def _in_fp32(heads: Tensor) -> Tensor:
    """Turn [1, heads, ...] into a contiguous [heads, ...] in fp32."""
    return heads[0].float().contiguous()


def _by_key_head(heads: Tensor, key_heads: int) -> Tensor:
    """Turn [1, query heads, nodes, width] into a contiguous [key heads, nodes, query heads of each, width] in fp32."""
    return torch.unflatten(heads[0], 0, (key_heads, -1)).transpose(1, 2).float().contiguous()


def _by_query_head(grouped: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `_by_key_head`. The result has a node's heads side by side in memory, as the layer's projections do."""
    return grouped.to(dtype).transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]


def _capped(scores: Tensor, cap: float) -> Tensor:
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def _add_mask(scores: Tensor, run: QueryRun) -> None:
    mask = run.make_mask()
    scores.unflatten(1, (len(mask), -1)).add_(mask[:, None])
