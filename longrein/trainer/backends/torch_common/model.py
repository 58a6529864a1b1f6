"""What the models of the torch backends share: every kind of pass is one loop over micro-batches."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from longrein.models.adapters.base import ModelAdapter
from longrein.models.lora import AttachedLoRA
from longrein.trainer.backends.base import TrainModel
from longrein.trainer.backends.torch_common.offload import HostCopy
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.sharded_export import ShardSource, TorchShardedExport
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.weights.export import ExportTransform
from longrein.weights.local_checkpoint import NamedTensor


class TorchModel(TrainModel):
    """A model whose passes, with or without gradients and its adapter, all go through `_run_micro_batches`."""

    family: ModelAdapter
    _dims: ParallelDims
    _lora: AttachedLoRA | None = None
    _export: ShardSource
    _sharded_export: TorchShardedExport | None = None

    @torch.no_grad()
    @override
    def forward(self, batch: Batch) -> BatchOutput:
        return self._run(batch, None)

    @override
    def forward_base(self, batch: Batch) -> BatchOutput:
        assert self._lora is not None
        with self._lora.disabled():
            return self.forward(batch)

    @override
    def forward_backward(self, batch: Batch, loss_gradient: LossGradient) -> BatchOutput:
        return self._run(batch, loss_gradient)

    @override
    def export_weights(self) -> Iterator[NamedTensor]:
        return self._export.whole_tensors()

    @override
    def export_shards(self, transform: ExportTransform) -> TorchShardedExport:
        self._sharded_export = TorchShardedExport(self._export, transform, self._dims)
        return self._sharded_export

    @override
    def offload(self) -> None:
        if self._sharded_export is not None:
            self._sharded_export.wait_until_read()
        self._dims.checkpoint_thread.submit(lambda: None).result()  # A save may be reading either copy.
        self._host_copy.offload(self._state_tensors())

    @override
    def onload(self) -> None:
        self._host_copy.onload()

    def _wait_to_change_weights(self) -> None:
        """Wait until the last version has been read from the parameters, which goes on beside the passes."""
        if self._sharded_export is not None:
            self._sharded_export.hold_step_until_read()

    @cached_property
    def _host_copy(self) -> HostCopy:
        return HostCopy(self._dims.device)

    @abstractmethod
    def _state_tensors(self) -> Iterator[Tensor]:
        """Yield the weights and the optimizer's state, which are what `offload` moves."""

    def _run(self, batch: Batch, loss_gradient: LossGradient | None) -> BatchOutput:
        for sample in batch.samples:
            self.family.check_input(sample.model_input)
        return self._run_micro_batches(batch, loss_gradient)

    @abstractmethod
    def _run_micro_batches(self, batch: Batch, loss_gradient: LossGradient | None) -> BatchOutput:
        """Cut the batch up and score it. With a `loss_gradient`, each forward pass gets its backward pass."""
