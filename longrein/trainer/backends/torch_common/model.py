"""What the models of the torch backends share: every kind of pass is one loop over micro-batches."""

from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from typing_extensions import override

from longrein.models.adapters.base import ModelAdapter
from longrein.models.files import ModelFiles
from longrein.models.lora import AttachedLoRA
from longrein.trainer.backends.base import TrainModel
from longrein.trainer.backends.fsdp.draft import DraftTrainer
from longrein.trainer.backends.fsdp.draft_export import ExportWithDraft
from longrein.trainer.backends.torch_common.offload import HostCopy
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.sharded_export import ShardSource, TorchShardedExport
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.trainer.config import BackendConfig
from longrein.weights.export import ExportTransform
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.quantize import master_weights


class TorchModel(TrainModel):
    """A model whose passes, with or without gradients and its adapter, all go through `_run_micro_batches`.

    A subclass has the model's own weights. Any draft head is stepped, saved and exported here, beside those.
    """

    family: ModelAdapter
    _dims: ParallelDims
    _lora: AttachedLoRA | None = None
    _export: ShardSource
    _sharded_export: TorchShardedExport | None = None
    _draft: DraftTrainer | None = None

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
        output = self._run(batch, loss_gradient)
        return output if self._draft is None else self._draft.report(output)

    @override
    def optim_step(self, learning_rate: float) -> float:
        self._wait_to_change_weights()
        grad_norm = self._apply_gradient(learning_rate)
        if self._draft is not None:
            self._draft.step(learning_rate, grad_norm)
        return grad_norm

    @override
    def save(self, folder: Path) -> Future[None]:
        writes = [self._save_state(folder)]
        if self._draft is not None:
            writes += self._draft.save(folder, self._host_copy.readable)

        def raise_any_failure() -> None:
            for write in writes:
                write.result()

        return self._dims.checkpoint_thread.submit(raise_any_failure)

    @override
    def load(self, folder: Path) -> None:
        self._wait_to_change_weights()
        self._load_state(folder)
        if self._draft is not None:
            self._draft.load(folder)

    @override
    def files_to_load(self, folder: Path) -> list[Path]:
        draft_files = [] if self._draft is None else self._draft.files_to_load(folder)
        return [*self._files_of_state(folder), *draft_files]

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
        draft_tensors = () if self._draft is None else self._draft.state_tensors()
        self._host_copy.offload([*self._state_tensors(), *draft_tensors])

    @override
    def onload(self) -> None:
        self._host_copy.onload()

    def _add_draft_head(self, folder: Path, config: BackendConfig) -> None:
        """Load the draft head of the model in a folder, to be trained and exported with it.

        The head computes in bf16 even if it is exported as codes, since its rounding changes no logprob.
        """
        self._draft = DraftTrainer(master_weights(ModelFiles(folder)).folder, config, self._dims)
        self._export = ExportWithDraft(self._export, self._draft, self._dims.device)

    def _wait_to_change_weights(self) -> None:
        """Wait until the last version has been read from the parameters, which goes on beside the passes."""
        if self._sharded_export is not None:
            self._sharded_export.hold_step_until_read()

    @cached_property
    def _host_copy(self) -> HostCopy:
        return HostCopy(self._dims.device)

    @abstractmethod
    def _apply_gradient(self, learning_rate: float) -> float:
        """Do what `optim_step` says, for the model's own weights."""

    @abstractmethod
    def _save_state(self, folder: Path) -> Future[None]:
        """Do what `save` says, for the model's own weights, on the checkpoint thread."""

    @abstractmethod
    def _load_state(self, folder: Path) -> None:
        """Read what `_save_state` wrote."""

    @abstractmethod
    def _files_of_state(self, folder: Path) -> list[Path]:
        """List the files that `_load_state` will read on this rank."""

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
