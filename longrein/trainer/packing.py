"""Packing samples into prefix trees, so that a token which several of them share is computed once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from longrein.trainer.batch import Int64s, Sample
from longrein.types.inputs import PrefixKeys, concatenate_inputs
from longrein.types.media import MediaSpan
from longrein.types.turns import ExpertIds, RoutedExperts, common_prefix

_PASS_COST = 1 / 16
"""What a forward pass costs however few tokens it has, as a share of the budget."""
_CAPS_TRIED = 24
"""How many limits on a tree's size are tried, to find the one that gives the ranks the most even work."""


@dataclass(frozen=True, kw_only=True)
class _RoutedSpan:
    """The part of one sample's routed experts that belongs to the nodes which it added to a tree."""

    experts: RoutedExperts
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class PackedTree:
    """One micro-batch: a prefix tree in which each node is a token.

    The nodes are in depth-first order, so a node's descendants follow it directly. Node `k` is therefore an ancestor
    of node `q`, or is `q`, exactly if `k <= q < ends[k]`. That is the attention mask.
    """

    tokens: Int64s
    """The token id of each node."""
    position_ids: Int64s
    """Each node's position in its own sequence."""
    ends: Int64s
    """For each node, the index after that of its last descendant."""
    positions: Int64s
    """For each of the tree's targets, the node that predicts it."""
    target_index: Int64s
    """For each of the tree's targets, its index in the batch's arrays."""
    media: tuple[MediaSpan, ...] = ()
    """The media, with positions that count nodes. The nodes of a span are together, and in one tree."""
    routed_spans: Sequence[_RoutedSpan] = ()
    """Where the nodes' experts are recorded, if they are to be replayed. They are large, so they are not copied."""

    def __len__(self) -> int:
        return len(self.tokens)

    def padded(self, multiple: int) -> "PackedTree":
        """Return the tree with one more sequence, which nothing reads, so that its length is such a multiple."""
        padding = -len(self) % multiple
        return replace(
            self,
            tokens=np.pad(self.tokens, (0, padding)),
            position_ids=np.concatenate([self.position_ids, np.arange(padding)]),
            ends=np.pad(self.ends, (0, padding), constant_values=len(self) + padding),
        )

    def parents(self) -> Int64s:
        """Return each node's parent, which is the last node before it that is one position earlier. A root's is -1."""
        keys = self.position_ids * len(self) + np.arange(len(self))
        order = keys.argsort()
        parents = order[np.searchsorted(keys[order], keys - len(self)) - 1]
        return np.where(self.position_ids == 0, -1, parents)

    def self_contained(self) -> "PackedTree":
        """Return the tree with a copy of just its own nodes' experts, as it is sent to another rank."""
        if not self.routed_spans:
            return self
        experts = RoutedExperts([(0, self.routed_experts())])
        return replace(self, routed_spans=[_RoutedSpan(experts=experts, start=0, end=len(self))])

    def routed_experts(self) -> ExpertIds:
        """Return the experts to replay, as [nodes, layers * experts chosen in each], with -1 for the padding."""
        experts = np.concatenate([span.experts.between(span.start, span.end) for span in self.routed_spans])
        return np.pad(experts, ((0, len(self) - len(experts)), (0, 0)), constant_values=-1)


@dataclass(frozen=True, kw_only=True)
class TreeSpan:
    """A tree that is planned and not built: a run of a `TreePacker`'s sorted samples, and its number of nodes."""

    start: int
    end: int
    size: int


class TreePacker:
    """A batch's samples, ready to be cut into prefix trees.

    The samples are sorted, so that none shares more with any earlier one than with the one just before it. A tree is
    then a run of neighboring samples, and each cut between two runs computes their shared prefix once more.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        keys = [_node_keys(sample) for sample in samples]
        if len({sample_keys.dtype for sample_keys in keys}) > 1:  # They are sorted as bytes, so need one width.
            keys = [sample_keys.astype("<i8") for sample_keys in keys]
        order = sorted(range(len(samples)), key=lambda index: keys[index].tobytes())
        self._samples = [samples[index] for index in order]
        lengths = np.array([len(sample.ids) for sample in self._samples])

        shared = [common_prefix(keys[before], keys[after]) for before, after in itertools.pairwise(order)]
        self._shared = np.array([0, *shared, 0])
        """How many tokens each sample shares with the one before it, and a 0 for the end."""
        self._nodes_before = np.concatenate([[0], np.cumsum(lengths - self._shared[:-1])])
        """How many nodes the samples before each one have, in a tree that is never cut."""
        self._possible_cuts = np.flatnonzero(self._shared[1:] < lengths) + 1
        """Where a tree may end: after a sample that the next does not extend."""

    def __len__(self) -> int:
        """Return the number of nodes in one tree of all the samples."""
        return int(self._nodes_before[-1])

    def sequences(self) -> list[PackedTree]:
        """Pack into trees with no fork, for a model that takes no attention mask. The largest come first."""
        return sorted(map(self.tree, self.spans(None)), key=len, reverse=True)

    def trees(self, budget: int, ranks: int) -> list[PackedTree]:
        """Pack into trees of at most `budget` nodes, unless one sequence is longer. The largest come first.

        So many `ranks` take the trees in turn and wait for each other, so smaller trees can finish sooner.
        """
        largest = min(budget, len(self))
        candidates = map(self.spans, caps_to_try(largest, ranks))
        quickest = min(candidates, key=lambda spans: duration_of([span.size for span in spans], largest, ranks))
        return sorted(map(self.tree, quickest), key=len, reverse=True)

    def spans(self, cap: float | None) -> list[TreeSpan]:
        """Plan trees of at most `cap` nodes, or with no cap trees that have no fork. None is built yet."""
        cuts = np.array([0, *self._possible_cuts]) if cap is None else self._cuts(cap)
        sizes = np.diff(self._nodes_before[cuts]) + self._shared[cuts[:-1]]
        bounds = zip(cuts[:-1].tolist(), cuts[1:].tolist(), sizes.tolist(), strict=True)
        return [TreeSpan(start=start, end=end, size=size) for start, end, size in bounds]

    def _cuts(self, cap: float) -> Int64s:
        """Choose where trees of at most `cap` nodes end: each where the cut costs least for what the tree holds."""
        nodes_before_cut = self._nodes_before[self._possible_cuts]
        cuts = [0]
        while cuts[-1] < len(self._samples):
            start = cuts[-1]
            limit = self._nodes_before[start] + cap - self._shared[start]
            first = np.searchsorted(self._possible_cuts, start, "right")
            last = np.searchsorted(nodes_before_cut, limit, "right")
            candidates = self._possible_cuts[first : max(last, first + 1)]
            cost = self._shared[candidates] + _PASS_COST * cap
            new_nodes = self._nodes_before[candidates] - self._nodes_before[start]
            cuts.append(int(candidates[(cost / new_nodes).argmin()]))
        return np.array(cuts)

    def tree(self, span: TreeSpan) -> PackedTree:
        """Build one of the trees that `spans` has planned."""
        samples = self._samples[span.start : span.end]
        shared_lengths = [0, *self._shared[span.start + 1 : span.end].tolist()]
        with_shared_length = list(zip(samples, shared_lengths, strict=True))
        nodes = concatenate_inputs(
            [sample.model_input.between(shared, len(sample.ids)) for sample, shared in with_shared_length]
        )

        position_ids = np.empty(len(nodes), np.int64)
        ends = np.empty(len(nodes), np.int64)
        positions = []
        routed_spans = []
        path = np.empty(0, np.int64)  # The node of each token of the sample.
        node_count = 0
        for sample, shared in with_shared_length:
            new_nodes = node_count + np.arange(len(sample.ids) - shared)
            node_count += len(new_nodes)
            path = np.concatenate([path[:shared], new_nodes])
            position_ids[new_nodes] = np.arange(shared, len(path))
            ends[path] = node_count
            positions.append(path[sample.positions])
            if sample.routed_experts is not None:
                routed_spans.append(_RoutedSpan(experts=sample.routed_experts, start=shared, end=len(sample.ids)))
        return PackedTree(
            tokens=nodes.ids.astype(np.int64),
            position_ids=position_ids,
            ends=ends,
            positions=np.concatenate(positions),
            target_index=np.concatenate([sample.target_index for sample in samples]),
            media=nodes.media,
            routed_spans=routed_spans,
        )


def caps_to_try(largest: int, ranks: int) -> list[float]:
    """List limits on a tree's size, from `largest` down to one at which every rank would have two trees."""
    caps: list[float] = np.geomspace(largest, largest / (2 * ranks), _CAPS_TRIED).round().tolist()
    return caps


def duration_of(sizes: Sequence[int], largest: int, ranks: int) -> float:
    """Estimate, in nodes, how long the ranks take over trees of these sizes, if those run side by side are alike."""
    largest_of_each_round = np.sort(sizes)[::-1][::ranks]
    return float((largest_of_each_round + _PASS_COST * largest).sum())


def _node_keys(sample: Sample) -> PrefixKeys:
    """Return what two samples must agree on to share a node: its prefix key, mixed with any experts to replay."""
    keys = sample.model_input.prefix_keys()
    if sample.routed_experts is None:
        return keys
    experts = sample.routed_experts.between(0, len(sample.ids))
    multipliers = np.random.default_rng(0).integers(2**63, size=experts.shape[1])
    return np.asarray(keys + np.einsum("ij,j", experts, multipliers))
