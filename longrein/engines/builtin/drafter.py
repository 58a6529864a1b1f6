"""Guessing a reply's next tokens with the model's draft head, for speculative decoding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longrein.engines.builtin.cache import CachedSequence, CacheNode, TokenCache
from longrein.engines.builtin.tree_pass import TreePass
from longrein.models.draft_head import DraftHead
from longrein.models.files import ModelFiles
from longrein.models.quantization.checkpoint import QuantizedCheckpoint
from longrein.models.tree_attention import tree_mask


class Drafter:
    """A model's draft head, with the model's last hidden state for each token in the cache.

    The head's keys and values are one more layer of the model's cache. While it guesses, the head has to go on from
    its own states. The model then computes those nodes, and `follow` redoes them from the model's states.
    """

    def __init__(self, model: Any, folder: Path, cache: TokenCache) -> None:
        self._model = model
        self._cache = cache
        self.head = DraftHead(model, ModelFiles(folder))
        empty = {name: torch.empty_like(tensor, device="cpu") for name, tensor in self.head.state_dict().items()}
        self.head.load_state_dict(empty, assign=True)
        self.head.requires_grad_(requires_grad=False)
        for parameter in self.head.parameters():  # The buffers stay in fp32, as the model's do.
            parameter.data = parameter.data.to(model.dtype)
        self.head.to(model.device)
        self._state_pool: Tensor | None = None
        """The model's last hidden state for each slot of the cache, with the shape [capacity, width]."""
        self.load(folder)

    def load(self, folder: Path) -> None:
        """Take the head's weights from a model folder."""
        files = ModelFiles(folder)
        DraftHead(self._model, files)  # It refuses files that lack a tensor.
        checkpoint = QuantizedCheckpoint(files)  # It reads plain tensors too.
        for name, tensor in self.head.stored_tensors().items():
            tensor.copy_(checkpoint.weight(name))

    def offload(self) -> None:
        """Forget the states, and move the head to the host."""
        self._state_pool = None
        self.head.to("cpu")

    def follow(self, tree: TreePass, states: Tensor) -> None:
        """Keep the model's [nodes, width] states from a pass, and fill the head's layer of the cache for its nodes."""
        if self._state_pool is None:
            self._state_pool = states.new_empty(self._cache.capacity, states.shape[1])
        self._state_pool[tree.write_slots] = states
        self._run(tree, self._states_of_parents(tree))

    def propose(self, counts: Mapping[CachedSequence, int]) -> dict[CacheNode, CachedSequence]:
        """Lengthen each sequence and its path by so many guesses, and return their nodes for the model to compute.

        Each sequence's path must be whole, and the model must have computed its last node but one in an earlier pass.
        """
        proposed: dict[CacheNode, CachedSequence] = {}
        head_states: dict[CacheNode | None, Tensor] = {}
        for depth in range(max(counts.values(), default=0)):
            sequences = [sequence for sequence, count in counts.items() if count > depth]
            tree = TreePass({sequence.path[-1]: sequence for sequence in sequences}, self._model.device)
            if depth == 0:
                previous_states = self._states_of_parents(tree)
            else:
                previous_states = torch.stack([head_states[parent] for parent in tree.parents.values()])
            states = self._run(tree, previous_states)
            head_states = dict(zip(tree.rows, states, strict=True))
            guesses = self._model.get_output_embeddings()(states).argmax(dim=1).tolist()
            for sequence in sequences:
                sequence.append(guesses[tree.rows[sequence.path[-1]]])
                proposed.setdefault(self._cache.extend(sequence), sequence)
        return proposed

    def _states_of_parents(self, tree: TreePass) -> Tensor:
        """Return the model's state at each node's parent. A first token has none, and nothing reads its result."""
        assert self._state_pool is not None
        return self._state_pool[[(parent or node).slot for node, parent in tree.parents.items()]]

    def _run(self, tree: TreePass, previous_states: Tensor) -> Tensor:
        is_first_token = tree.positions[:, None] == 0
        attended = tree.ancestors & ((tree.key_positions > 0) | is_first_token)
        self._cache.select(write_slots=tree.write_slots, read_slots=tree.read_slots)
        states: Tensor = self.head(
            self._model.get_input_embeddings()(tree.tokens),
            previous_states,
            tree.positions,
            attention_mask=tree_mask(self.head, attended, tree.positions, tree.key_positions, previous_states.dtype),
            cache=self._cache,
        )
        return states
