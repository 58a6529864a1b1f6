"""The tokens of one forward pass of the built-in engine, and the cached tokens that each of them attends to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from longrein.engines.builtin.cache import CachedSequence, CacheNode


class TreePass:
    """Some nodes of the cache's trie, as the tensors that a forward pass takes."""

    def __init__(self, nodes: Mapping[CacheNode, CachedSequence], device: torch.device) -> None:
        """Lay out the nodes in their order. Each comes with a sequence whose path it is on."""

        def tensor(values: Any) -> torch.Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=device)

        sequences = list(dict.fromkeys(nodes.values()))
        path_slots = [np.array([node.slot for node in sequence.path]) for sequence in sequences]
        read_slots = np.unique(np.concatenate(path_slots))
        on_path = np.zeros((len(sequences), len(read_slots)), bool)
        slot_positions = np.zeros(len(read_slots), np.int64)
        for row, slots in enumerate(path_slots):
            columns = np.searchsorted(read_slots, slots)
            on_path[row, columns] = True
            slot_positions[columns] = np.arange(len(slots))
        row_of_sequence = {sequence: row for row, sequence in enumerate(sequences)}
        same_path = torch.from_numpy(on_path[[row_of_sequence[sequence] for sequence in nodes.values()]]).to(device)

        self.rows = {node: row for row, node in enumerate(nodes)}
        """Each node's row in the tensors."""
        self.parents = {node: sequence.parent_of(node) for node, sequence in nodes.items()}
        self.tokens = tensor([node.token for node in nodes])
        self.positions = tensor([node.position for node in nodes])
        self.write_slots = tensor([node.slot for node in nodes])
        self.read_slots = tensor(read_slots)
        self.key_positions = tensor(slot_positions)
        """The position of the token in each of `read_slots`."""
        self.ancestors = same_path & (self.key_positions <= self.positions[:, None])
        """Whether a slot holds the node itself or a token before it, as [nodes, read slots]."""
