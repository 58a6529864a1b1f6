"""Packing samples into prefix trees, so that a token which several of them share is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longrein.core.turns import common_prefix
from longrein.trainer.targets import Sample, Targets


@dataclass(frozen=True)
class PackedTree:
    """A micro-batch. Its nodes are in depth-first order, so a node's descendants follow it directly."""

    tokens: Tensor  # [nodes]
    depths: Tensor  # [nodes]
    ends: Tensor  # [nodes]: one past the node's last descendant
    targets: Targets

    def ancestors(self, device: torch.device) -> Tensor:
        """[queries, keys]: whether the key is the query or comes before it on its branch."""
        nodes = torch.arange(len(self.tokens), device=device)
        return (nodes[None, :] <= nodes[:, None]) & (nodes[:, None] < self.ends.to(device)[None, :])


def pack(samples: Iterable[Sample], budget: int) -> list[PackedTree]:
    """Trees of at most `budget` nodes, unless one sample alone is longer."""
    # In sorted order, a sample shares no more with any earlier one than with the one just before it.
    ordered = sorted(samples, key=lambda sample: sample.ids.tobytes())
    trees: list[list[tuple[Sample, int]]] = []
    size = 0
    for sample in ordered:
        shared = common_prefix(trees[-1][-1][0].ids, sample.ids) if trees else 0
        if not trees or (size + len(sample.ids) - shared > budget and shared < len(sample.ids)):
            trees.append([])
            size = shared = 0
        trees[-1].append((sample, shared))
        size += len(sample.ids) - shared
    return [_tree(members) for members in trees]


def _tree(members: list[tuple[Sample, int]]) -> PackedTree:
    tokens = torch.from_numpy(np.concatenate([sample.ids[shared:] for sample, shared in members])).long()
    depths, ends = torch.empty_like(tokens), torch.empty_like(tokens)
    path, size, targets = torch.empty(0, dtype=torch.long), 0, []
    for sample, shared in members:
        start, size = size, size + len(sample.ids) - shared
        path = torch.cat([path[:shared], torch.arange(start, size)])
        depths[start:size] = torch.arange(shared, len(path))
        ends[path] = size
        targets.append(replace(sample.targets, positions=path[sample.targets.positions]))
    return PackedTree(tokens, depths, ends, Targets.join(targets))
