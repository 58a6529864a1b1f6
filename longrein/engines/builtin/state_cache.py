"""The recurrent states of a hybrid model, kept after a few of the tokens in the KV cache."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from longrein.engines.builtin.cache import CacheNode
from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.segments import NO_PARENT, Segments
from longrein.models.recurrence.tree import tree_convolution, tree_scan

_EMPTY_SLOT = 0
"""The slot that always holds zeros, which is the state before a sequence's first token."""


class StateCache:
    """The states after up to `capacity` nodes. It is also the `Recurrence` that the model's layers call.

    A state is as large as the keys and values of about a thousand tokens, so few nodes have one, and the one that has
    gone unused for longest makes room for a new one. A sequence goes on from the last state on its path, and computes
    the tokens after that again. Losing a state therefore costs time, and never changes a result.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self._device = device
        self._slots = OrderedDict[CacheNode, int]()
        """The slot of each node that has a state, the most recently used last."""
        self._free_slots: list[int] = []
        self._history_pools: dict[int, Tensor] = {}
        """For each layer, the last inputs of its convolution, with shape [slots, width - 1, channels]."""
        self._state_pools: dict[int, Tensor] = {}
        """For each layer, the states of its scan, with shape [slots, heads, key width, value width]."""
        self._segments: Segments
        self._read_slots = torch.empty(0)
        self._write_slots = torch.empty(0)
        self.release()

    def __contains__(self, node: CacheNode) -> bool:
        return node in self._slots

    def release(self) -> None:
        """Forget every state, and free the pools' memory."""
        self._slots.clear()
        # Low slots go first, so the untouched part of a pool costs no memory on a CPU.
        self._free_slots = list(range(self.capacity, _EMPTY_SLOT, -1))
        self._history_pools.clear()
        self._state_pools.clear()

    def select(
        self, parents: Mapping[CacheNode, CacheNode | None], *, keep: Iterable[CacheNode], drop: Iterable[CacheNode]
    ) -> None:
        """Prepare the next forward pass, which computes the keys of `parents` in their order.

        Each parent must come earlier in the pass, or have a state. Afterwards the nodes of `keep` that were computed
        or had a state have one, and the other nodes of `drop` have none.
        """
        row_of: dict[CacheNode | None, int] = {}
        parent_rows = []
        read_slots = []
        for node, parent in parents.items():
            parent_rows.append(row_of.get(parent, NO_PARENT))
            if parent not in row_of:
                read_slots.append(_EMPTY_SLOT if parent is None else self._slots[parent])
            row_of[node] = len(row_of)

        # A layer reads all its slots before it writes any, so this pass may fill a slot that it has just read.
        kept = dict.fromkeys(keep)
        self.drop(node for node in drop if node not in kept)
        for node in kept:
            if node in self._slots:
                self._slots.move_to_end(node)
        saved = [node for node in kept if node in row_of]
        write_slots = [self._slot_for(node) for node in saved]

        saved_rows = np.array([row_of[node] for node in saved], np.int64)
        self._segments = Segments(np.array(parent_rows), self._device, saved=saved_rows)
        self._read_slots = torch.tensor(read_slots, dtype=torch.long, device=self._device)
        self._write_slots = torch.tensor(write_slots, dtype=torch.long, device=self._device)

    def drop(self, nodes: Iterable[CacheNode]) -> None:
        """Forget the states of any of these nodes that have one."""
        for node in nodes:
            if node in self._slots:
                self._free_slots.append(self._slots.pop(node))

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, *, layer: int) -> Tensor:
        """Apply a layer's convolution to the pass's nodes, with the cached inputs before them."""
        if layer not in self._history_pools:
            channels, width = weight.shape
            self._history_pools[layer] = self._new_pool((width - 1, channels), inputs.dtype)
        pool = self._history_pools[layer]
        outputs, histories = tree_convolution(self._segments, inputs, weight, bias, pool[self._read_slots])
        pool[self._write_slots] = histories
        return outputs

    def scan(self, inputs: ScanInputs, *, layer: int) -> Tensor:
        """Run a layer's recurrence over the pass's nodes, from the cached states before them."""
        if layer not in self._state_pools:
            _, heads, value_width = inputs.value.shape
            self._state_pools[layer] = self._new_pool((heads, inputs.key.shape[-1], value_width), torch.float32)
        pool = self._state_pools[layer]
        outputs, states = tree_scan(self._segments, inputs, pool[self._read_slots])
        pool[self._write_slots] = states
        return outputs

    def _slot_for(self, node: CacheNode) -> int:
        if node not in self._slots:
            self._slots[node] = self._free_slots.pop() if self._free_slots else self._slots.popitem(last=False)[1]
        return self._slots[node]

    def _new_pool(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        pool = torch.empty(self.capacity + 1, *shape, dtype=dtype, device=self._device)
        pool[_EMPTY_SLOT] = 0
        return pool
