"""Attention over a tree, in which a node sees its ancestors. Neither path builds or pays for the whole mask."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from transformers import AttentionInterface

from longrein.models.tree_attention import window_of
from longrein.trainer.packing import PackedTree

NAME = "longrein_tree"
"""What transformers knows it as. The model's forward pass takes a `TreeAttention` as its `tree`."""
FLEX_BLOCK = 128
_CPU_BLOCK = 256
NO_WINDOW = 2**30


class TreeAttention:
    """One tree's masks, which its layers share. Tensors are [1, heads, nodes, width]."""

    def __init__(self, tree: PackedTree, device: torch.device, context: DeviceMesh) -> None:
        self._depths, self._ends = (each.to(device, torch.int32) for each in (tree.depths, tree.ends))
        self._context = context
        self._masks: dict[int, Any] = {}
        self.calls = 0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float, sinks: Tensor | None, cap: float
    ) -> Tensor:
        self.calls += 1
        if (ranks := self._context.size()) > 1:
            # Ulysses (arXiv:2309.14509): each rank trades its share of the nodes for a share of the heads.
            if key.shape[1] % ranks:
                key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
            query, key, value = (_Trade.apply(each, self._context, 1, 2) for each in (query, key, value))
            sinks = None if sinks is None else sinks.chunk(ranks)[self._context.get_local_rank()]
        if window not in self._masks:
            self._masks[window] = (block_mask if query.is_cuda else _blocks)(self._depths, self._ends, window)
        output = (_flex if query.is_cuda else _by_blocks)(query, key, value, self._masks[window], scale, sinks, cap)
        return output if ranks == 1 else _Trade.apply(output, self._context, 2, 1)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **given: Any) -> tuple[Tensor, None]:
    window = window_of(module.config, module.layer_idx) or NO_WINDOW
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    output = given["tree"](query, key, value, window, scale, given.get("s_aux"), given.get("softcap") or 0.0)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)


def _sees(depths: Tensor, ends: Tensor, window: int | Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    return (keys <= queries) & (queries < ends[keys]) & (depths[queries] - depths[keys] < window)


def _blocks(depths: Tensor, ends: Tensor, window: int) -> list[tuple[Tensor, Tensor]]:
    """For each run of queries, the keys that any of them sees, and an additive [queries, keys] mask."""
    blocks = []
    for queries in torch.arange(len(ends)).split(_CPU_BLOCK):
        # In depth-first order, an ancestor from before the run is an ancestor of its first node.
        keys = torch.cat([(ends[: queries[0]] > queries[0]).nonzero()[:, 0], queries])
        keys = keys[depths[keys] > depths[queries].min() - window]
        blocks.append((keys, _sees(depths, ends, window, queries[:, None], keys).float().log()))
    return blocks


def _by_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: Any, scale: float, sinks: Tensor | None, cap: float
) -> Tensor:
    outputs = []
    for queries, (seen, mask) in zip(query.split(_CPU_BLOCK, 2), blocks, strict=True):
        keys, values = key.index_select(2, seen), value.index_select(2, seen)
        if sinks is None and not cap:
            attend = torch.nn.functional.scaled_dot_product_attention
            outputs.append(attend(queries, keys, values, mask.to(query.dtype), scale=scale, enable_gqa=True))
            continue
        keys, values = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (keys, values))
        scores = (queries @ keys.mT * scale).float()
        scores = (cap * (scores / cap).tanh() if cap else scores) + mask
        outputs.append(_with_sinks(scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1), sinks))
    return torch.cat(outputs, 2)


def block_mask(depths: Tensor, ends: Tensor, window: int) -> BlockMask:
    """From each block's extremes alone. The nodes must fill whole blocks."""
    depth, end = (each.view(-1, FLEX_BLOCK) for each in (depths, ends))
    starts = torch.arange(0, len(ends), FLEX_BLOCK, device=ends.device)
    queries, deepest, shallowest = starts[:, None], depth.amax(1), depth.amin(1)
    some = (starts <= queries) & (end.amax(1) > queries) & (shallowest[:, None] - deepest < window)
    full = (starts < queries) & (end.amin(1) >= queries + FLEX_BLOCK) & (deepest[:, None] - shallowest < window)
    reach = torch.tensor(window, device=ends.device)  # As a number, each window would be compiled apart.

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(some & ~full), *listed(full), FLEX_BLOCK, lambda _, __, q, k: _sees(depths, ends, reach, q, k)
    )


@functools.cache
def _compiled() -> Any:
    # With fullgraph, too many variants are an error. Without it they would run uncompiled, on the whole mask.
    torch._dynamo.config.recompile_limit = 64
    # A pipeline computes a layer again after later passes, and must then get the graph that it had (pytorch#166926).
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    return torch.compile(flex_attention, fullgraph=True)


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float, sinks: Tensor | None, cap: float) -> Any:
    capped = (lambda score, b, h, q, k: cap * torch.tanh(score / cap)) if cap else None
    wanted = AuxRequest(lse=sinks is not None)
    output, extra = _compiled()(query, key, value, capped, mask, scale, enable_gqa=True, return_aux=wanted)
    return _with_sinks(output, extra.lse, sinks)


def _with_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score for each head, which takes its share of the softmax and has no value."""
    if sinks is None:
        return output
    return (output * (logsumexp - sinks.float()[:, None]).sigmoid()[..., None]).to(output.dtype)


class _Trade(torch.autograd.Function):
    """Divides one dimension among the ranks, and joins what they send along another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: DeviceMesh, divide: int, join: int) -> Tensor:
        ctx.back = (ranks, join, divide)
        sent = torch.stack(tensor.chunk(ranks.size(), divide)).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks.get_group())
        return torch.cat(received.unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Trade.apply(gradient, *ctx.back), None, None, None
