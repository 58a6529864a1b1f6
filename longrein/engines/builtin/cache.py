"""The KV cache: a trie with one slot for each token, so that any shared prefix is computed and kept once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False, slots=True)
class Node:
    token: int
    slot: int
    position: int
    children: dict[int, "Node"] = field(default_factory=dict)


class TokenCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.roots = defaultdict[tuple[str | None, str | None], Node](lambda: Node(-1, -1, -1))
        """By adapter and salt."""
        self._free: list[int] = []
        self._pools: dict[int, list[torch.Tensor]] = {}
        self._writes = self._reads = torch.empty(0)
        self.keep_only([])

    @property
    def free(self) -> int:
        return len(self._free)

    def add(self, parent: Node, token: int) -> Node:
        node = parent.children[token] = Node(token, self._free.pop(), parent.position + 1)
        return node

    def keep_only(self, paths: Iterable[list[Node]]) -> None:
        kept = {node for path in paths for node in path}
        for node in (*self.roots.values(), *kept):
            node.children = {token: child for token, child in node.children.items() if child in kept}
        for key in [key for key, root in self.roots.items() if not root.children]:
            del self.roots[key]
        # Low slots go first, so the untouched part of the pool costs no memory on a CPU.
        self._free = sorted(set(range(self.capacity)) - {node.slot for node in kept}, reverse=True)

    def release(self) -> None:
        self.keep_only([])
        self._pools.clear()

    def select(self, writes: torch.Tensor, reads: torch.Tensor) -> None:
        """Sets the slots that the next forward pass fills, and those that it attends to."""
        self._writes, self._reads = writes, reads

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What transformers' attention layers call, with [1, heads, tokens, width] tensors."""
        if layer not in self._pools:
            self._pools[layer] = [x.new_empty(self.capacity, x.shape[1], x.shape[3]) for x in (keys, values)]
        seen = []
        for pool, new in zip(self._pools[layer], (keys, values), strict=True):
            pool[self._writes] = new[0].transpose(0, 1)
            seen.append(pool.index_select(0, self._reads).transpose(0, 1)[None])
        return seen[0], seen[1]
