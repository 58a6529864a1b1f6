"""A batch as one rank's forward passes, and their results put together again. Every backend runs these."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from longrein.trainer.backends import attention
from longrein.trainer.backends.base import Output
from longrein.trainer.backends.experts import Routing
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.trainer.packing import PackedTree, TreePacker
from longrein.trainer.targets import Batch, LossInputs

_ZERO = torch.zeros(1, dtype=torch.long)
_IDLE = PackedTree(tokens=_ZERO, depths=_ZERO, ends=_ZERO + 1, positions=_ZERO[:0], places=_ZERO[:0])


@dataclass(frozen=True)
class Pass:
    """This rank's run of one tree's nodes, and the targets that those predict."""

    tokens: Tensor  # [1, nodes]
    depths: Tensor  # [1, nodes]
    attention: attention.TreeAttention
    routing: Routing
    positions: Tensor  # [targets]
    places: Tensor  # [targets]
    targets: LossInputs


class Passes:
    def __init__(
        self, batch: Batch, world: ParallelDims, budget: int | None, experts: tuple[int, int], runs: int = 1
    ) -> None:
        """With no `budget`, each is a plain sequence. `experts` has the model's layers and the experts of each.

        The nodes of a pass divide into so many `runs`.
        """
        for sample in batch.samples:
            sample.model_input.text_ids("The training backend")
        self._batch, self._world, self._forest = batch, world, TreePacker(batch.samples)
        self._trees = self._forest.trees(budget, world.data.size()) if budget else self._forest.sequences()
        block = attention.FLEX_BLOCK if budget and world.device.type == "cuda" else 1
        self._multiple = math.lcm(world.context.size() * runs, block)
        self._scores = torch.zeros(2, len(batch.targets))
        self._tally = torch.zeros(experts[0], experts[1] + 1, device=world.device)

    def __len__(self) -> int:
        return math.ceil(len(self._trees) / self._world.data.size())

    def __iter__(self) -> Iterator[Pass]:
        data = self._world.data
        for index in range(data.get_local_rank(), len(self) * data.size(), data.size()):
            # Ranks work in step, so one with no tree left runs a lone token with no target.
            yield self._pass((self._trees[index] if index < len(self._trees) else _IDLE).padded(self._multiple))

    def record(self, one: Pass, scores: Tensor, entropies: Tensor) -> None:
        if self._world.tensor.get_local_rank() == 0:
            self._scores[:, one.places] = torch.stack([scores, entropies]).detach().cpu()

    def output(self) -> Output:
        """Every rank calls it, and gets the same."""
        dist.all_reduce(self._scores)
        if len(tally := self._tally.cpu()):
            dist.all_reduce(tally)
        loads, sizes = tally[:, :-1], (sum(map(len, self._trees)), len(self._forest))
        changed = float(tally[:, -1].sum() / loads.sum().clamp(min=1))
        return Output(self._scores[0], self._scores[1], *sizes, loads / loads.sum(1, True).clamp(min=1), changed)

    def _pass(self, tree: PackedTree) -> Pass:
        device, context = self._world.device, self._world.context
        size = len(tree) // context.size()
        first = size * context.get_local_rank()
        nodes, own = slice(first, first + size), (first <= tree.positions) & (tree.positions < first + size)
        tokens, depths = (each[None, nodes].to(device) for each in (tree.tokens, tree.depths))
        positions, places = (tree.positions[own] - first).to(device), tree.places[own]
        targets, routes = self._batch.targets[places].to(device), None
        if tree.routed and len(self._tally):
            routes = tree.routes()[nodes].to(device).view(size, len(self._tally), -1)
        routing = Routing(size, positions, targets.weights, routes, self._batch.prices, self._tally)
        return Pass(tokens, depths, attention.TreeAttention(tree, device, context), routing, positions, places, targets)
