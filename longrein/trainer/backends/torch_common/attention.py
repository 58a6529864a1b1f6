"""Attention over a tree, in which a node sees its ancestors. Neither path builds or pays for the whole mask."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from transformers import AttentionInterface

from longrein.models.tree_attention import window_of
from longrein.runtime.accelerator import runs_triton
from longrein.trainer.backends import compat
from longrein.trainer.backends.torch_common.all_to_all import SeqAllToAll
from longrein.trainer.backends.torch_common.plain_attention import QueryRun, attend_by_runs
from longrein.trainer.packing import PackedTree

NAME = "longrein_tree"
"""The name of this attention in transformers. The model's forward pass takes a `TreeAttention` as its `tree`."""
FLEX_BLOCK = 128
_RUN_NODES = 64
_RUN_KEYS_MULTIPLE = 32
"""A run's keys are padded to such a multiple, because a CPU generates code for each new shape of a matrix product."""
_MOST_KEPT_KEYS = 2048
"""The layers share a run's mask, unless it has more keys than these. Then each makes it anew, to save memory."""
NO_WINDOW = 2**30
_WIDE_HEAD = 256
_WIDE_HEAD_OPTIONS = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 2}
"""Smaller tiles for wider heads. With torch's own, Gemma 4's heads of 512 need more shared memory than an H100 has."""
_HEADS = 1
_NODES = 2


class TreeAttention:
    """Attention over one tree, with the masks that its layers share. Tensors are [1, heads, nodes, width].

    A GPU runs flex attention with a block mask. A CPU or an NPU runs plain attention on each run of queries and their
    ancestors.
    """

    def __init__(self, tree: PackedTree, device: torch.device, context: DeviceMesh) -> None:
        self._position_ids = torch.tensor(tree.position_ids, dtype=torch.int32)
        self._ends = torch.tensor(tree.ends, dtype=torch.int32)
        self._device = device
        self._uses_flex = runs_triton(device)
        self._context = context
        self._masks_by_window: dict[int, Any] = {}
        self.calls = 0

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        window: int,
        scale: float,
        sinks: Tensor | None = None,
        cap: float = 0.0,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Attend with this rank's nodes. `cap` is a soft cap on the scores, unless it is 0.

        With `selected`, the `packed_bits` of [nodes, nodes] for the whole tree, a node sees only those ancestors.
        """
        self.calls += 1
        mask = self._mask(window, selected)
        attend = _flex if self._uses_flex else _plain
        context_size = self._context.size()
        if context_size == 1:
            return attend(query, key, value, mask, scale, sinks, cap)

        # Ulysses (arXiv:2309.14509): each rank trades its share of the nodes for a share of the heads.
        if key.shape[_HEADS] % context_size:
            key, value = _for_every_query_head(query, key, value)
        query, key, value = (SeqAllToAll.apply(part, self._context, _HEADS, _NODES) for part in (query, key, value))
        if sinks is not None:
            sinks = sinks.chunk(context_size)[self._context.get_local_rank()]
        output = attend(query, key, value, mask, scale, sinks, cap)
        local_output: Tensor = SeqAllToAll.apply(output, self._context, _NODES, _HEADS)
        return local_output

    def ancestors(self, nodes: slice) -> Tensor:
        """Return what each of a run of this rank's nodes may see, as [the run, the tree's nodes up to its last]."""
        first_node = len(self._ends) // self._context.size() * self._context.get_local_rank()
        keys = torch.arange(first_node + nodes.stop, device=self._device)
        queries = keys[first_node + nodes.start :, None]
        return (keys <= queries) & (queries < self._ends_on_device[: len(keys)])

    def for_all_nodes(self, rows: Tensor) -> Tensor:
        """Gather a row for each of the tree's nodes, given those of this rank's. No gradient flows back."""
        if self._context.size() == 1:
            return rows
        gathered = [torch.empty_like(rows) for _ in range(self._context.size())]
        dist.all_gather(gathered, rows.contiguous(), self._context.get_group())
        return torch.cat(gathered)

    @functools.cached_property
    def _ends_on_device(self) -> Tensor:
        return self._ends.to(self._device)

    def _mask(self, window: int, selected: Tensor | None) -> Any:
        if self._uses_flex and selected is not None:
            return block_mask(self._position_ids.to(self._device), self._ends_on_device, window, selected)
        if window not in self._masks_by_window:
            self._masks_by_window[window] = self._shared_mask(window)
        mask = self._masks_by_window[window]
        return mask if selected is None else _selected_runs(mask, selected)

    def _shared_mask(self, window: int) -> Any:
        if self._uses_flex:
            return block_mask(self._position_ids.to(self._device), self._ends_on_device, window)
        return _runs(self._position_ids, self._ends, window, self._device)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **kwargs: Any) -> tuple[Tensor, None]:
    output = kwargs["tree"](
        query,
        key,
        value,
        window=window_of(module.config, module.layer_idx) or NO_WINDOW,
        scale=kwargs.get("scaling") or query.shape[-1] ** -0.5,
        sinks=kwargs.get("s_aux"),
        cap=kwargs.get("softcap") or 0.0,
    )
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)


def _sees(position_ids: Tensor, ends: Tensor, window: int | Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    return (keys <= queries) & (queries < ends[keys]) & (position_ids[queries] - position_ids[keys] < window)


def _runs(position_ids: Tensor, ends: Tensor, window: int, device: torch.device) -> list[QueryRun]:
    """Cut the nodes into runs, for plain attention.

    The keys are chosen on the host, which would otherwise wait for the device to count them.
    """
    device_position_ids = position_ids.to(device)
    device_ends = ends.to(device)

    def additive_mask(nodes: slice, keys: Tensor, key_count: int) -> Tensor:
        queries = torch.arange(nodes.start, nodes.stop, device=device)[:, None]
        mask = torch.where(_sees(device_position_ids, device_ends, window, queries, keys), 0.0, -torch.inf)
        mask[:, key_count:] = -torch.inf
        return mask

    runs = []
    for first in range(0, len(ends), _RUN_NODES):
        nodes = slice(first, min(first + _RUN_NODES, len(ends)))
        # In depth-first order, an ancestor from before the run is an ancestor of its first node.
        keys = (ends[: nodes.stop] > first).nonzero()[:, 0]
        keys = keys[position_ids[keys] > position_ids[nodes].min() - window]
        padded = torch.nn.functional.pad(keys, (0, -len(keys) % _RUN_KEYS_MULTIPLE)).to(device)
        make_mask = functools.partial(additive_mask, nodes, padded, len(keys))
        is_kept = len(keys) <= _MOST_KEPT_KEYS
        runs.append(QueryRun(nodes=nodes, keys=padded, make_mask=functools.cache(make_mask) if is_kept else make_mask))
    return runs


def _selected_runs(runs: list[QueryRun], selected: Tensor) -> list[QueryRun]:
    def narrowed(run: QueryRun) -> Tensor:
        queries = torch.arange(run.nodes.start, run.nodes.stop, device=selected.device)[:, None]
        return run.make_mask().where(_is_set(selected, queries, run.keys), -torch.inf)

    return [replace(run, make_mask=functools.partial(narrowed, run)) for run in runs]


def packed_bits(flags: Tensor) -> Tensor:
    """Pack each row of a matrix of booleans into bytes, the first of each eight in the lowest bit."""
    octets = torch.nn.functional.pad(flags, (0, -flags.shape[1] % 8)).unflatten(1, (-1, 8)).to(torch.uint8)
    bits: Tensor = octets << torch.arange(8, dtype=torch.uint8, device=flags.device)
    return bits.sum(2, dtype=torch.uint8)


def _is_set(bits: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    shifted: Tensor = bits[rows, columns // 8].int() >> (columns % 8)
    return shifted & 1 == 1


def _plain(
    query: Tensor, key: Tensor, value: Tensor, runs: Any, scale: float, sinks: Tensor | None, cap: float
) -> Tensor:
    output, lse = attend_by_runs(query, key, value, runs, scale=scale, cap=cap, with_lse=sinks is not None)
    return _with_sinks(output, lse, sinks)


def _for_every_query_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[_HEADS] // key.shape[_HEADS]
    return key.repeat_interleave(repeats, _HEADS), value.repeat_interleave(repeats, _HEADS)


def block_mask(position_ids: Tensor, ends: Tensor, window: int, selected: Tensor | None = None) -> BlockMask:
    """Make flex attention's mask from each block's extremes alone. The nodes must fill whole blocks."""
    shallowest, deepest = position_ids.view(-1, FLEX_BLOCK).aminmax(dim=1)
    first_end, last_end = ends.view(-1, FLEX_BLOCK).aminmax(dim=1)
    key_starts = torch.arange(0, len(ends), FLEX_BLOCK, device=ends.device)
    query_starts = key_starts[:, None]
    # Both are [query blocks, key blocks].
    any_seen = (key_starts <= query_starts) & (last_end > query_starts) & (shallowest[:, None] - deepest < window)
    all_seen = (key_starts < query_starts) & (first_end >= query_starts + FLEX_BLOCK)
    all_seen &= deepest[:, None] - shallowest < window
    if selected is not None:
        all_seen = torch.zeros_like(all_seen)
    window_tensor = torch.tensor(window, device=ends.device)  # As a number, each window would be compiled apart.

    def counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_seen = _sees(position_ids, ends, window_tensor, query, key)
        return is_seen if selected is None else is_seen & _is_set(selected, query, key)

    return BlockMask.from_kv_blocks(
        *counts_and_indices(any_seen & ~all_seen), *counts_and_indices(all_seen), FLEX_BLOCK, sees
    )


@functools.cache
def _compiled() -> Any:
    # With fullgraph, too many variants are an error. Without it they would run uncompiled, on the whole mask.
    torch._dynamo.config.recompile_limit = 64
    compat.keep_compiled_graphs_in_order()
    return torch.compile(flex_attention, fullgraph=True)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float, sinks: Tensor | None, cap: float
) -> Tensor:
    capped = (lambda score, b, h, q, k: cap * torch.tanh(score / cap)) if cap else None
    request = AuxRequest(lse=sinks is not None)
    options = _WIDE_HEAD_OPTIONS if query.shape[-1] > _WIDE_HEAD else None
    output, aux = _compiled()(
        query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=options, return_aux=request
    )
    return _with_sinks(output, aux.lse, sinks)


def _with_sinks(output: Tensor, logsumexp: Tensor | None, sinks: Tensor | None) -> Tensor:
    """Apply any sinks. A sink is one more score for each head. It takes its share of the softmax and has no value."""
    if sinks is None:
        return output
    assert logsumexp is not None
    return (output * (logsumexp - sinks.float()[:, None]).sigmoid()[..., None]).to(output.dtype)
