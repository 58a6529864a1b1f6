"""A model on torch's FSDP2. One process is a world of size one."""

from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from longrein.models.adapters.base import model_adapter_for
from longrein.models.files import ModelFiles
from longrein.models.lora import AttachedLoRA
from longrein.models.recurrence.layers import recurrent_layers, use_tree_recurrence
from longrein.models.tree_attention import empty_model, tree_unsupported_reason
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.fsdp.draft import SharedMatrices
from longrein.trainer.backends.fsdp.export import FsdpExport
from longrein.trainer.backends.fsdp.optimizer import FsdpOptimizer
from longrein.trainer.backends.fsdp.scorer import Scorer
from longrein.trainer.backends.fsdp.sharding import local_indices, shard
from longrein.trainer.backends.fsdp.support import check_supported
from longrein.trainer.backends.torch_common import attention
from longrein.trainer.backends.torch_common.adapter_config import adapter_config_for
from longrein.trainer.backends.torch_common.micro_batches import MicroBatch, MicroBatches
from longrein.trainer.backends.torch_common.model import TorchModel
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.pretrained import PretrainedTensors
from longrein.trainer.backends.torch_common.quantization import QuantizedParameters, is_served_quantized
from longrein.trainer.backends.torch_common.routing import MixtureShape, RoutingReplay
from longrein.trainer.backends.torch_common.sparse_attention import SPARSE_LAYER_TYPES, use_sparse_tree_attention
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.trainer.config import BackendConfig
from longrein.weights.quantize import master_weights


class FsdpModel(TorchModel):
    """The model's own transformers code, with its weights sharded among the ranks."""

    def __init__(
        self,
        folder: Path,
        config: BackendConfig,
        dims: ParallelDims,
        *,
        head: Head = "tokens",
        frozen: bool = False,
        rounded: bool = True,
    ) -> None:
        """Load the model. With `rounded` false, a frozen one keeps its files' values, even those finer than bf16."""
        masters = master_weights(ModelFiles(folder)).folder
        self._config = config
        self._dims = dims
        dtype = dims.compute_dtype(config)
        self._model = empty_model(masters, dtype if dtype == torch.float32 else None, scalar=head == "scalar")
        pretrained = PretrainedTensors(masters, self._model)
        self._model.requires_grad_(not frozen and config.lora is None)
        self.family = model_adapter_for(self._model)
        check_supported(self.family, config)
        self._use_tree_attention()
        self._is_hybrid = bool(recurrent_layers(self._model))
        use_tree_recurrence(self._model, dims.device)

        if config.lora is not None and not frozen:
            self.adapter_config = adapter_config_for(self.family, config.lora, head)
            self._lora = AttachedLoRA(self._model, self.adapter_config)
            if head == "scalar":
                self._model.score.requires_grad_()

        routers = self.family.routers()
        self._replays = [RoutingReplay(router) for router in routers]
        self._mixture = None
        if routers:
            layer_count = self._model.config.get_text_config().num_hidden_layers
            self._mixture = MixtureShape(layers=layer_count, experts=routers[0].expert_count)

        self.scorer: Any = Scorer(self._model, head)
        shard(self.scorer, self.family, pretrained, config, dims)
        self.trained = {name: tensor for name, tensor in self._model.named_parameters() if tensor.requires_grad}
        quantized = self._quantize(folder, pretrained) if is_served_quantized(folder, head) else None
        self._optimizer = None if frozen else FsdpOptimizer(self.trained, config, dims, quantized)
        self._export = FsdpExport(
            self.family, self.trained, pretrained, folder=masters, device=dims.device, is_adapter=self._lora is not None
        )
        if config.draft_head and head == "tokens" and not frozen:
            self._add_draft_head(folder, config)
        if frozen and rounded:  # As version 0 is, so that a policy starts with no KL from its reference.
            for parameter in self._model.parameters():
                parameter.to_local().copy_(parameter.to_local().bfloat16())

    @override
    def _apply_gradient(self, learning_rate: float) -> float:
        assert self._optimizer is not None
        return self._optimizer.step(learning_rate)

    @override
    def _save_state(self, folder: Path) -> Future[None]:
        assert self._optimizer is not None
        return self._optimizer.save(folder, self._host_copy.readable)

    @override
    def _load_state(self, folder: Path) -> None:
        assert self._optimizer is not None
        self._optimizer.load(folder)

    @override
    def _files_of_state(self, folder: Path) -> list[Path]:
        assert self._optimizer is not None
        return self._optimizer.files_to_load(folder)

    @override
    def _state_tensors(self) -> Iterator[Tensor]:
        yield from self._model.parameters()
        if self._optimizer is not None:
            yield from self._optimizer.tensors().values()

    def _quantize(self, served: Path, pretrained: PretrainedTensors) -> QuantizedParameters:
        """Round the frozen parameters, and return what the optimizer rounds the others with."""
        parameters = dict(self._model.named_parameters())
        parts = {name: local_indices(parameter) for name, parameter in parameters.items()}
        quantized = QuantizedParameters(served, pretrained, parts)
        for name in parameters.keys() - self.trained.keys():
            quantized.round(name, parameters[name].to_local())
        return quantized

    def _use_tree_attention(self) -> None:
        self.tree_unsupported_reason = tree_unsupported_reason(self._model, SPARSE_LAYER_TYPES)
        if self.tree_unsupported_reason is None:
            self._model.set_attn_implementation(attention.NAME)
            use_sparse_tree_attention(self._model)

    @override
    def _run_micro_batches(self, batch: Batch, loss_gradient: LossGradient | None) -> BatchOutput:
        budget = None if self.tree_unsupported_reason else self._dims.micro_batch_tokens(self._config)
        micro_batches = MicroBatches(batch, self._dims, budget=budget, mixture=self._mixture)
        for micro_batch in micro_batches:
            for replay in self._replays:
                replay.routing = micro_batch.routing
            scores, entropies, states = self.scorer(
                micro_batch.positions, micro_batch.target_tokens, micro_batch.temperatures, **self._inputs(micro_batch)
            )
            if loss_gradient is not None:
                if self._draft is not None:  # Until the backward pass, FSDP has the two matrices whole.
                    matrices = SharedMatrices(
                        embedding=self._model.get_input_embeddings().weight,
                        output=self._model.get_output_embeddings().weight,
                    )
                    self._draft.accumulate(micro_batch, states, matrices, len(batch.tokens))
                micro_batch.surrogate_loss(scores, entropies, loss_gradient).backward()
            micro_batches.record(micro_batch, scores, entropies)
        self.scorer.reshard()
        return micro_batches.output()

    def _inputs(self, micro_batch: MicroBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {
            "input_ids": micro_batch.tokens,
            "position_ids": self.family.position_ids(micro_batch.position_ids),
        }
        if self.tree_unsupported_reason is None:
            inputs["tree"] = micro_batch.attention
        if self._is_hybrid:
            inputs["recurrence"] = micro_batch.recurrence
        return inputs
