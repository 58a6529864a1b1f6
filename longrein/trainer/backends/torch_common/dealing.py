"""Dealing a batch's trees to the data-parallel ranks, when each of those may hold only some of the samples.

The ranks run one tree each at a time and wait for each other, which makes a round. Each packs the samples that it
holds, and they tell each other only the sizes. Trees of like size then go into one round. A tree stays with the rank
that holds it, unless that rank has another in the same round.
"""

from collections import defaultdict
from dataclasses import dataclass

from longrein.trainer import rpc
from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.batch import Batch
from longrein.trainer.packing import PackedTree, TreePacker, TreeSpan, caps_to_try, duration_of
from longrein.trainer.shares import all_gather
from longrein.weights.publisher import ObjectCollectives, SingleRank


@dataclass(frozen=True, kw_only=True)
class DealtTrees:
    """One rank's part of a batch's trees, and the size of them all."""

    trees: list[PackedTree | None]
    """This rank's tree in each round, or None if the round has none for it."""
    computed_tokens: int
    """The nodes of all the ranks' trees."""
    tree_tokens: int
    """The nodes that there would be if each rank's samples were one tree."""


@dataclass(frozen=True, kw_only=True)
class _HeldTree:
    holder: int
    """The rank that has the tree's samples."""
    span: TreeSpan


_Round = dict[int, _HeldTree]
"""The tree that each rank runs in one round."""


def deal_trees(batch: Batch, ranks: TorchCollectives, budget: int | None) -> DealtTrees:
    """Pack into trees of at most `budget` nodes, or with no budget into plain sequences. Every rank calls this."""
    packer = TreePacker(batch.samples)
    holders: ObjectCollectives = ranks if batch.is_divided else SingleRank()
    tree_tokens = sum(all_gather(holders, len(packer), int))
    if budget is None:
        spans_by_holder = all_gather(holders, packer.spans(None), list[TreeSpan])
    else:
        spans_by_holder = _quickest_spans(packer, holders, largest=min(budget, tree_tokens), ranks=ranks.size)

    trees: list[PackedTree | None] = []
    for dealt in _rounds(spans_by_holder, ranks.size):
        received = _move_trees(dealt, packer, ranks) if batch.is_divided else None
        if received is None and ranks.rank in dealt:
            trees.append(packer.tree(dealt[ranks.rank].span))
        else:
            trees.append(received)
    computed_tokens = sum(span.size for spans in spans_by_holder for span in spans)
    return DealtTrees(trees=trees, computed_tokens=computed_tokens, tree_tokens=tree_tokens)


def _quickest_spans(
    packer: TreePacker, holders: ObjectCollectives, *, largest: int, ranks: int
) -> list[list[TreeSpan]]:
    """Return each holder's trees, under the one limit on their size with which all are done soonest."""
    candidates = [packer.spans(cap) for cap in caps_to_try(largest, ranks)]
    sizes_by_holder = all_gather(holders, [[span.size for span in spans] for spans in candidates], list[list[int]])
    durations = []
    for candidate in range(len(candidates)):
        sizes = [size for holder_sizes in sizes_by_holder for size in holder_sizes[candidate]]
        durations.append(duration_of(sizes, largest, ranks))
    return all_gather(holders, candidates[durations.index(min(durations))], list[TreeSpan])


def _rounds(spans_by_holder: list[list[TreeSpan]], ranks: int) -> list[_Round]:
    """Put the largest trees in the first round, and so on. Among trees of one size, the holders take turns."""
    keyed = []
    for holder, spans in enumerate(spans_by_holder):
        earlier_of_size = defaultdict[int, int](int)
        for span in spans:
            keyed.append(((-span.size, earlier_of_size[span.size]), _HeldTree(holder=holder, span=span)))
            earlier_of_size[span.size] += 1
    ordered = [tree for _, tree in sorted(keyed, key=lambda pair: pair[0])]

    rounds = []
    for first in range(0, len(ordered), ranks):
        dealt: _Round = {}
        displaced = []
        for tree in ordered[first : first + ranks]:
            if tree.holder in dealt:
                displaced.append(tree)
            else:
                dealt[tree.holder] = tree
        free_ranks = [rank for rank in range(ranks) if rank not in dealt]
        rounds.append(dealt | dict(zip(free_ranks, displaced, strict=False)))
    return rounds


def _move_trees(dealt: _Round, packer: TreePacker, ranks: TorchCollectives) -> PackedTree | None:
    """Send this rank's trees that others run in a round, and return the one that it is sent, if any."""
    outgoing = {}
    for rank, tree in dealt.items():
        if tree.holder == ranks.rank and rank != ranks.rank:
            outgoing[rank] = rpc.encode(packer.tree(tree.span).self_contained())
    holder = dealt[ranks.rank].holder if ranks.rank in dealt else ranks.rank
    incoming = ranks.exchange(outgoing, None if holder == ranks.rank else holder)
    if incoming is None:
        return None
    received: PackedTree = rpc.decode(incoming, PackedTree)
    return received
