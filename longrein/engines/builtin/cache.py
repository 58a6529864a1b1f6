"""The KV cache: a trie with one slot for each token, so that any shared prefix is computed and kept once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from longrein.types.inputs import ModelInput


@dataclass(eq=False, slots=True, kw_only=True)
class CacheNode:
    """One token of the trie, whose keys and values are in one slot of each layer's pool."""

    token: int
    slot: int
    position: int
    children: dict[int, "CacheNode"] = field(default_factory=dict)
    """The nodes that follow it, by their prefix keys."""


class CachedSequence:
    """A request's tokens, and the nodes of as many of the first ones as are cached."""

    def __init__(self, prompt: ModelInput, *, adapter: str | None = None, salt: str | None = None) -> None:
        self.tokens: list[int] = prompt.ids.tolist()
        self.prefix_keys: list[int] = prompt.prefix_keys().tolist()
        self.adapter = adapter
        self.salt = salt
        self.path: list[CacheNode] = []

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def uncached(self) -> int:
        """The number of tokens that have no node yet."""
        return len(self.tokens) - len(self.path)

    def append(self, token: int) -> None:
        """Add a sampled token. It is text, so it is its own prefix key."""
        self.tokens.append(token)
        self.prefix_keys.append(token)

    def truncate(self, length: int) -> None:
        """Keep only so many of the first tokens, and their nodes."""
        del self.tokens[length:]
        del self.prefix_keys[length:]
        del self.path[length:]

    def parent_of(self, node: CacheNode) -> CacheNode | None:
        """Return the node before one that is on the path, or None for the first."""
        return self.path[node.position - 1] if node.position else None


class TokenCache:
    """The keys and values of up to `capacity` tokens. It is also the cache object that transformers' layers call."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._roots = defaultdict[tuple[str | None, str | None], CacheNode](_new_root)
        """A trie for each adapter and salt."""
        self._free_slots: list[int] = []
        self._pools: dict[int, list[torch.Tensor]] = {}
        """For each layer, its keys and its values, with shape [capacity, heads, width]."""
        self._write_slots = torch.empty(0)
        self._read_slots = torch.empty(0)
        self.keep_only([])

    @property
    def free(self) -> int:
        """The number of slots that hold no token."""
        return len(self._free_slots)

    def find_next(self, sequence: CachedSequence) -> CacheNode | None:
        """Look for the node of the first token after the sequence's path. Another sequence may have made it."""
        key = sequence.prefix_keys[len(sequence.path)]
        return self._end_of_path(sequence).children.get(key)

    def extend(self, sequence: CachedSequence) -> CacheNode:
        """Lengthen the sequence's path by one node, and return it. It may be new, so the next pass must compute it."""
        position = len(sequence.path)
        node = self.find_next(sequence)
        if node is None:
            node = CacheNode(token=sequence.tokens[position], slot=self._free_slots.pop(), position=position)
            self._end_of_path(sequence).children[sequence.prefix_keys[position]] = node
        sequence.path.append(node)
        return node

    def keep_only(self, sequences: Iterable[CachedSequence]) -> None:
        """Free every slot that is not on the path of one of these sequences."""
        kept = {node for sequence in sequences for node in sequence.path}
        for node in (*self._roots.values(), *kept):
            node.children = {key: child for key, child in node.children.items() if child in kept}
        for namespace, root in list(self._roots.items()):
            if not root.children:
                del self._roots[namespace]
        # Low slots go first, so the untouched part of the pool costs no memory on a CPU.
        self._free_slots = sorted(set(range(self.capacity)) - {node.slot for node in kept}, reverse=True)

    def release(self) -> None:
        """Forget every token, and free the pools' memory."""
        self.keep_only([])
        self._pools.clear()

    def select(self, *, write_slots: torch.Tensor, read_slots: torch.Tensor) -> None:
        """Set the slots that the next forward pass fills, and those that it attends to."""
        self._write_slots = write_slots
        self._read_slots = read_slots

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store a layer's new keys and values, and return all that it attends to.

        transformers' attention layers call this. Every tensor has the shape [1, heads, tokens, width].
        """
        if layer not in self._pools:
            self._pools[layer] = [new.new_empty(self.capacity, new.shape[1], new.shape[3]) for new in (keys, values)]
        key_pool, value_pool = self._pools[layer]
        return self._write_and_read(key_pool, keys), self._write_and_read(value_pool, values)

    def _write_and_read(self, pool: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        pool[self._write_slots] = new[0].transpose(0, 1)
        return pool.index_select(0, self._read_slots).transpose(0, 1)[None]

    def _end_of_path(self, sequence: CachedSequence) -> CacheNode:
        if sequence.path:
            return sequence.path[-1]
        return self._roots[sequence.adapter, sequence.salt]


def _new_root() -> CacheNode:
    return CacheNode(token=-1, slot=-1, position=-1)
