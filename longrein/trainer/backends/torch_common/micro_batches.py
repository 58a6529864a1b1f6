"""A batch as one rank's forward passes, and their results put together again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from longrein.runtime.accelerator import runs_triton
from longrein.trainer.backends.torch_common.attention import FLEX_BLOCK, TreeAttention
from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.dealing import deal_trees
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.recurrence import TreeRecurrence
from longrein.trainer.backends.torch_common.routing import MixtureShape, NodeBalance, Routing, RoutingTally
from longrein.trainer.batch import ROUTER_BALANCE, Batch, BatchOutput, Int64s, LossGradient
from longrein.trainer.packing import PackedTree

_IDLE_TREE = PackedTree(
    tokens=np.zeros(1, np.int64),
    position_ids=np.zeros(1, np.int64),
    ends=np.ones(1, np.int64),
    positions=np.zeros(0, np.int64),
    target_index=np.zeros(0, np.int64),
)
"""A lone token with no target. Ranks work in step, so one that has no tree left runs this."""


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """This rank's run of one tree's nodes, and the targets that those predict. The tensors are on its device."""

    tree: PackedTree
    """The whole tree, of which the other context-parallel ranks have the other runs."""
    nodes: slice
    """This rank's run."""
    tokens: Tensor  # [1, nodes]
    position_ids: Tensor  # [1, nodes]
    attention: TreeAttention
    recurrence: TreeRecurrence
    routing: Routing | None
    """What the routers are to do, if the model has any."""
    positions: Tensor
    """For each target, the node that predicts it, counted from this rank's first."""
    target_index: Int64s
    target_tokens: Tensor
    temperatures: Tensor

    def surrogate_loss(self, scores: Tensor, entropies: Tensor, loss_gradient: LossGradient) -> Tensor:
        """Return a scalar that has the real loss's gradient: the sum of each output times its cotangent."""
        if len(scores) == 0:
            return scores.sum()  # The backward pass must still run, for its collectives.
        score_values, entropy_values = torch.stack([scores, entropies]).detach().cpu().numpy()
        cotangents = loss_gradient(self.target_index, score_values, entropy_values)
        total = (scores * torch.tensor(cotangents.scores, device=scores.device)).sum()
        if cotangents.entropies is not None:
            total = total + (entropies * torch.tensor(cotangents.entropies, device=scores.device)).sum()
        return total


class MicroBatches:
    """The micro-batches that this rank runs for one batch. Every rank has equally many."""

    def __init__(
        self,
        batch: Batch,
        dims: ParallelDims,
        *,
        budget: int | None,
        mixture: MixtureShape | None,
        sequence_parallel: int = 1,
    ) -> None:
        """Pack the batch into trees of at most `budget` nodes, or with no budget into plain sequences.

        The backend may divide this rank's nodes further, into `sequence_parallel` equal runs.
        """
        self._batch = batch
        self._dims = dims
        self._dealt = deal_trees(batch, TorchCollectives(dims.data.get_group()), budget)
        self._size_multiple = dims.context.size() * sequence_parallel
        if budget is not None and runs_triton(dims.device):
            self._size_multiple = math.lcm(self._size_multiple, FLEX_BLOCK)
        self._scores_and_entropies = torch.zeros(2, len(batch.tokens))
        self._tally = None
        if mixture is not None:
            self._tally = RoutingTally(mixture, dims.device, copies=dims.tensor.size() // sequence_parallel)

    def __len__(self) -> int:
        return len(self._dealt.trees)

    def __iter__(self) -> Iterator[MicroBatch]:
        for tree in self._dealt.trees:
            yield self._micro_batch((tree or _IDLE_TREE).padded(self._size_multiple))

    def record(self, micro_batch: MicroBatch, scores: Tensor, entropies: Tensor) -> None:
        """Keep a micro-batch's results for `output`."""
        if self._dims.tensor.get_local_rank() == 0:  # The other ranks that split the layers have the same.
            results = torch.stack([scores, entropies]).detach().cpu()
            self._scores_and_entropies[:, torch.from_numpy(micro_batch.target_index)] = results

    def output(self) -> BatchOutput:
        """Put the results of all ranks together. Every rank calls this, and gets the same."""
        dist.all_reduce(self._scores_and_entropies)
        scores, entropies = self._scores_and_entropies.numpy()
        output = BatchOutput(
            scores=scores,
            entropies=entropies,
            computed_tokens=self._dealt.computed_tokens,
            tree_tokens=self._dealt.tree_tokens,
        )
        if self._tally is None:
            return output
        totals = self._tally.totals()
        return replace(
            output,
            expert_loads=totals.expert_loads,
            rerouted_share=totals.rerouted_share,
            aux_losses={} if self._batch.router_balance is None else {ROUTER_BALANCE: totals.balance_loss},
        )

    def _micro_batch(self, tree: PackedTree) -> MicroBatch:
        context = self._dims.context
        node_count = len(tree) // context.size()
        first_node = node_count * context.get_local_rank()
        nodes = slice(first_node, first_node + node_count)
        is_here = (nodes.start <= tree.positions) & (tree.positions < nodes.stop)
        positions = self._on_device(tree.positions[is_here] - first_node)
        target_index = tree.target_index[is_here]
        return MicroBatch(
            tree=tree,
            nodes=nodes,
            tokens=self._on_device(tree.tokens[None, nodes]),
            position_ids=self._on_device(tree.position_ids[None, nodes]),
            attention=TreeAttention(tree, self._dims.device, context),
            recurrence=TreeRecurrence(tree, self._dims.device, context),
            routing=self._routing(tree, nodes, positions, target_index),
            positions=positions,
            target_index=target_index,
            target_tokens=self._on_device(self._batch.tokens[target_index]),
            temperatures=self._on_device(self._batch.temperatures[target_index]),
        )

    def _routing(self, tree: PackedTree, nodes: slice, positions: Tensor, target_index: Int64s) -> Routing | None:
        if self._tally is None:
            return None
        node_count = nodes.stop - nodes.start
        target_counts = torch.zeros(node_count, device=positions.device)  # `bincount` would make the host wait.
        target_counts.index_add_(0, positions, torch.ones_like(positions, dtype=target_counts.dtype))
        routing = Routing(tally=self._tally, target_counts=target_counts)
        if tree.routed_spans:
            recorded = self._on_device(tree.routed_experts()[nodes])
            routing.recorded_experts = recorded.view(node_count, self._tally.shape.layers, -1)
        balance = self._batch.router_balance
        if balance is not None:
            target_weights = self._on_device(balance.target_weights[target_index])
            node_weights = torch.zeros_like(routing.target_counts).index_add_(0, positions, target_weights)
            routing.balance = NodeBalance(node_weights=node_weights, coefficients=self._on_device(balance.coefficients))
        return routing

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=self._dims.device)
