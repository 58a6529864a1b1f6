"""Packing samples into prefix trees, so that a token which several of them share is computed once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longrein.trainer.targets import Sample
from longrein.types.inputs import concatenate_inputs
from longrein.types.media import MediaSpan
from longrein.types.turns import RoutedExperts, common_prefix

_PASS_COST = 1 / 16
"""What a pass costs however few tokens it has, as a share of the budget."""
_CAPS_TRIED = 24


@dataclass(frozen=True)
class PackedTree:
    """A micro-batch. Its nodes are in depth-first order, so a node's descendants follow it directly."""

    tokens: Tensor  # [nodes]
    depths: Tensor  # [nodes]
    ends: Tensor  # [nodes]: one past the node's last descendant
    positions: Tensor  # [targets]: the node that predicts each
    places: Tensor  # [targets]: where each is in the batch
    routed: Sequence[tuple[RoutedExperts, int, int]] = ()
    """The spans of its samples that the nodes are, if their experts are to be replayed."""
    media: tuple[MediaSpan, ...] = ()
    """The media, with positions that count nodes. The nodes of a span are together, and in one tree."""

    def __len__(self) -> int:
        return len(self.tokens)

    def padded(self, multiple: int) -> "PackedTree":
        """With lone nodes at the end, which nothing reads."""
        extra = torch.arange(len(self), len(self) + -len(self) % multiple)
        tokens, depths = (torch.cat([each, torch.zeros_like(extra)]) for each in (self.tokens, self.depths))
        return replace(self, tokens=tokens, depths=depths, ends=torch.cat([self.ends, extra + 1]))

    def routes(self) -> Tensor:
        """[nodes, layers * experts chosen in each], with -1 for the padding."""
        routes = torch.from_numpy(np.concatenate([path.between(*span) for path, *span in self.routed]))
        return torch.nn.functional.pad(routes, (0, 0, 0, len(self) - len(routes)), value=-1)


class TreePacker:
    """A batch's samples in sorted order, where one shares no more with any earlier one than with the one before."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        keys = [_keys(sample) for sample in samples]
        if len({sample_keys.dtype for sample_keys in keys}) > 1:  # They are sorted as bytes, so need one width.
            keys = [sample_keys.astype("<i8") for sample_keys in keys]
        keyed = sorted(zip(keys, samples, strict=True), key=lambda pair: pair[0].tobytes())
        self._samples = [sample for _, sample in keyed]
        self._lengths = np.array([len(sample.ids) for sample in self._samples])
        shared = [common_prefix(a, b) for (a, _), (b, _) in itertools.pairwise(keyed)]
        self._shared = np.array([0, *shared, 0])
        self._totals = np.concatenate([[0], np.cumsum(self._lengths - self._shared[:-1])])
        """The nodes of the samples before each."""
        self._leaves = np.flatnonzero(self._shared[1:] < self._lengths) + 1
        """Where a tree may end: after a sample that the next does not extend."""

    def __len__(self) -> int:
        """The nodes, if it is never cut."""
        return int(self._totals[-1])

    def sequences(self) -> list[PackedTree]:
        """Trees with no fork, for a model that takes no mask."""
        return self._trees(np.array([0, *self._leaves]))

    def trees(self, budget: int, ranks: int) -> list[PackedTree]:
        """Of at most `budget` nodes, unless one sequence is longer. Ranks take them in turn, in step."""

        def cost(cuts: NDArray[np.int64]) -> float:
            sizes = np.diff(self._totals[cuts]) + self._shared[cuts[:-1]]
            return float((np.sort(sizes)[::-1][::ranks] + _PASS_COST * top).sum())

        top = min(budget, len(self))
        caps = np.geomspace(top, top / (2 * ranks), _CAPS_TRIED).round()
        return self._trees(min((self._cuts(cap) for cap in caps), key=cost))

    def _cuts(self, cap: float) -> NDArray[np.int64]:
        """Each cut computes a shared prefix once more, so it goes where that costs least for what the tree holds."""
        cuts, totals = [0], self._totals[self._leaves]
        while (start := cuts[-1]) < len(self._samples):
            first = np.searchsorted(self._leaves, start, "right")
            last = np.searchsorted(totals, self._totals[start] + cap - self._shared[start], "right")
            ends = self._leaves[first : max(last, first + 1)]
            waste = (self._shared[ends] + _PASS_COST * cap) / (self._totals[ends] - self._totals[start])
            cuts.append(int(ends[waste.argmin()]))
        return np.array(cuts)

    def _trees(self, cuts: NDArray[np.int64]) -> list[PackedTree]:
        """The largest first, so that those which run side by side are alike."""
        return sorted(itertools.starmap(self._tree, itertools.pairwise(cuts.tolist())), key=len, reverse=True)

    def _tree(self, first: int, last: int) -> PackedTree:
        members = list(zip(self._samples[first:last], [0, *self._shared[first + 1 : last].tolist()], strict=True))
        nodes = concatenate_inputs([sample.model_input.between(shared, len(sample.ids)) for sample, shared in members])
        tokens = torch.from_numpy(nodes.ids).long()
        depths, ends = torch.empty_like(tokens), torch.empty_like(tokens)
        path, size, positions = torch.empty(0, dtype=torch.long), 0, []
        for sample, shared in members:
            start, size = size, size + len(sample.ids) - shared
            path = torch.cat([path[:shared], torch.arange(start, size)])
            depths[start:size] = torch.arange(shared, len(path))
            ends[path] = size
            positions.append(path[sample.positions])
        places = torch.cat([sample.places for sample, _ in members])
        routed = [(sample.routes, shared, len(sample.ids)) for sample, shared in members if sample.routes]
        return PackedTree(tokens, depths, ends, torch.cat(positions), places, routed, nodes.media)


def _keys(sample: Sample) -> NDArray[Any]:
    """What two samples must agree on to share a node: its prefix key, mixed with any experts that it replays."""
    keys = sample.model_input.prefix_keys()
    if sample.routes is None:
        return keys
    routes = sample.routes.between(0, len(sample.ids))
    factors = np.random.default_rng(0).integers(2**63, size=routes.shape[1])
    return np.asarray(keys + np.einsum("ij,j", routes, factors))
