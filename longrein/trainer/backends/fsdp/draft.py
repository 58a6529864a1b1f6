"""Training a model's draft head beside the policy. On either backend, FSDP divides the head among the ranks."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from longrein.models.adapters.base import model_adapter_for
from longrein.models.draft_head import DraftHead
from longrein.models.files import ModelFiles
from longrein.models.tree_attention import empty_model
from longrein.telemetry.logs import warn_once
from longrein.trainer.backends.fsdp.optimizer import FsdpOptimizer
from longrein.trainer.backends.fsdp.sharding import local_indices, shard_without_values
from longrein.trainer.backends.torch_common import attention
from longrein.trainer.backends.torch_common.draft_loss import draft_loss
from longrein.trainer.backends.torch_common.micro_batches import MicroBatch
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.pretrained import set_tensor
from longrein.trainer.backends.torch_common.shards import PartLayout, experts_apart
from longrein.trainer.backends.torch_common.sparse_attention import use_sparse_tree_attention
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.trainer.batch import DRAFT_LOSS, BatchOutput
from longrein.trainer.config import BackendConfig
from longrein.weights.tensor_shards import TensorShard

_SUBFOLDER = "draft"
"""Where the head's state is in the policy's checkpoint."""


@dataclass(frozen=True, kw_only=True)
class SharedMatrices:
    """The two whole [vocabulary, width] matrices of the policy that its draft head borrows."""

    embedding: Tensor
    output: Tensor


class DraftTrainer:
    """A draft head with its own gradient, clipping, optimizer and checkpoint.

    It learns the policy's distribution at each of a batch's targets. All that it takes from the policy is detached, so
    no gradient can reach the policy. Every rank has one and makes every call but `accumulate`. Only the ranks of the
    last pipeline stage hold any of the head, since they have the policy's last hidden states.
    """

    def __init__(self, folder: Path, config: BackendConfig, dims: ParallelDims) -> None:
        self._dims = dims
        self.stored = StoredTensors(folder)
        self._learning_rate_ratio = (config.draft_learning_rate or config.learning_rate) / config.learning_rate
        model = empty_model(folder, dims.compute_dtype(config))
        model.set_attn_implementation(attention.NAME)
        self.head: Any = DraftHead(model, ModelFiles(folder))
        self._totals = torch.zeros(3, dtype=torch.float64, device=dims.device)
        """Since `report`: the number of targets, and the sums of their cross-entropies and agreements."""
        self.trained_names = list(self.head.as_stored(dict(self.head.named_parameters())))
        """The names in the files of the head's parameters."""
        self._parameters: dict[str, Any] = {}
        self._part_layouts: dict[str, PartLayout] = {}
        self._optimizer = None
        if dims.pipeline.get_local_rank() == dims.pipeline.size() - 1:
            self._load(config)
            self._optimizer = FsdpOptimizer(self._parameters, config, dims)

    def accumulate(self, micro_batch: MicroBatch, states: Tensor, matrices: SharedMatrices, target_count: int) -> None:
        """Add a micro-batch's part of the gradient of the mean loss of a batch with `target_count` targets.

        `states` are the policy's last hidden states at this rank's nodes, as [nodes, width].
        """
        tree = micro_batch.tree
        states = states.detach()
        parents = torch.tensor(tree.parents()[micro_batch.nodes], device=states.device)
        # A first token has no parent, so the head gets any state for it. No other node sees it, and it has no loss.
        ends = np.where(tree.position_ids == 0, np.arange(len(tree)) + 1, tree.ends)
        draft_states = self.head(
            matrices.embedding.detach()[micro_batch.tokens[0]],
            micro_batch.attention.for_all_nodes(states)[parents],
            micro_batch.position_ids[0],
            attention_mask=None,
            tree=attention.TreeAttention(replace(tree, ends=ends), states.device, self._dims.context),
        )
        positions = micro_batch.positions
        at_targets = draft_states[positions]
        loss = draft_loss(at_targets, states[positions], matrices.output, micro_batch.temperatures)
        counted = parents[positions] >= 0
        at_targets.backward(loss.gradient * counted[:, None] / target_count)
        if self._dims.tensor.get_local_rank() == 0:  # The other ranks that split the layer have the same.
            figures = torch.stack([torch.ones_like(loss.agreements), loss.cross_entropies, loss.agreements])
            self._totals += (figures * counted).sum(1)

    def report(self, output: BatchOutput) -> BatchOutput:
        """Add the head's figures to the output of a batch, all of whose micro-batches have been accumulated."""
        totals = self._totals.to("cpu", copy=True)
        self._totals.zero_()
        dist.all_reduce(totals)
        cross_entropy, agreement = (totals[1:] / totals[0]).tolist()
        return replace(output, aux_losses=output.aux_losses | {DRAFT_LOSS: cross_entropy}, draft_agreement=agreement)

    def step(self, policy_learning_rate: float, policy_grad_norm: float) -> None:
        """Follow one of the policy's updates. If that was skipped, the head's gradient is only cleared."""
        if self._optimizer is None:
            return
        if not math.isfinite(policy_grad_norm):
            self.head.zero_grad()
        elif not math.isfinite(self._optimizer.step(policy_learning_rate * self._learning_rate_ratio)):
            warn_once("The draft head's gradient was not finite, so it skipped an update. The policy did not.")

    def save(self, folder: Path, readable: Callable[[Tensor], Tensor]) -> list[Future[None]]:
        """Begin to write the head's state into the policy's checkpoint, and return this rank's writes."""
        if self._optimizer is None:
            return []
        return [self._optimizer.save(folder / _SUBFOLDER, readable)]

    def load(self, folder: Path) -> None:
        """Read the head's state from the policy's checkpoint, which may be of any layout."""
        if self._optimizer is not None:
            self._optimizer.load(folder / _SUBFOLDER)

    def files_to_load(self, folder: Path) -> list[Path]:
        """List the files that `load` will read on this rank."""
        return [] if self._optimizer is None else self._optimizer.files_to_load(folder / _SUBFOLDER)

    def state_tensors(self) -> Iterator[Tensor]:
        """Yield this rank's part of the weights and of the optimizer's state."""
        if self._optimizer is not None:
            yield from self.head.parameters()
            yield from self._optimizer.tensors().values()

    def held_shards(self) -> Iterator[TensorShard]:
        """Yield views of this rank's parts of the head's parameters, as boxes of the tensors in the files."""
        for name, parameter in self._parameters.items():
            expert_names = self.head.expert_names(name)
            part = parameter.detach().to_local()
            for piece in self._part_layouts[name].shards(self.head.layout.stored_name(name), part):
                if expert_names:
                    yield from experts_apart(piece, expert_names)
                else:
                    yield piece

    def _load(self, config: BackendConfig) -> None:
        """Divide the head among the stage's ranks, and read this rank's slices."""
        head = self.head
        use_sparse_tree_attention(head)
        for name, buffer in list(head.named_buffers()):
            if buffer.is_meta:  # Such as a router's bias.
                set_tensor(head, name, self.stored[head.layout.stored_name(name)].float())
        shard_without_values(head, model_adapter_for(head), config, self._dims)
        for name, parameter in head.named_parameters():
            self._parameters[name] = parameter
            self._part_layouts[name] = PartLayout(parameter.shape, local_indices(parameter))
        for piece in self.held_shards():
            rows, *columns = piece.box.slices
            piece.values.copy_(self.stored.rows(piece.name, rows)[(slice(None), *columns)])
