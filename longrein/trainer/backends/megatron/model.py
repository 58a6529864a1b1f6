"""A model on megatron-core's pipeline schedules, DDP and distributed optimizer."""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from typing_extensions import override

from longrein.models.adapters.base import model_adapter_for
from longrein.models.lora import peft_name
from longrein.models.tree_attention import empty_model
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.megatron import checkpoint
from longrein.trainer.backends.megatron.bridge import bridge_for, refusal
from longrein.trainer.backends.megatron.lora import MegatronLoRA
from longrein.trainer.backends.megatron.optimizer import MegatronOptimizer
from longrein.trainer.backends.megatron.parameters import ParameterCatalog, load_parameters
from longrein.trainer.backends.megatron.stage import PipelineStage
from longrein.trainer.backends.torch_common.adapter_config import adapter_config_for
from longrein.trainer.backends.torch_common.micro_batches import MicroBatch, MicroBatches
from longrein.trainer.backends.torch_common.model import TorchModel
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.routing import MixtureShape
from longrein.trainer.backends.torch_common.tensors import StoredTensors, named
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.trainer.config import BackendConfig
from longrein.weights.local_checkpoint import NamedTensor


class MegatronModel(TorchModel):
    """A Hugging Face model that is rebuilt from Megatron's layers. This rank holds its part of one pipeline stage."""

    def __init__(
        self, folder: Path, config: BackendConfig, dims: ParallelDims, *, head: Head, frozen: bool, fused: bool
    ) -> None:
        """Load the model. With `fused`, its layers are Transformer Engine's."""
        self._config = config
        self._dims = dims
        self._stored = StoredTensors(folder)
        hf_model = empty_model(folder, scalar=head == "scalar")
        self.family = model_adapter_for(hf_model)
        self._drops_head = head == "scalar" or hf_model.config.tie_word_embeddings
        bridge = bridge_for(hf_model.config, dims.compute_dtype(config), fused=fused)
        self._mixture = None
        if bridge.config.num_moe_experts:
            self._mixture = MixtureShape(
                layers=hf_model.config.num_hidden_layers, experts=bridge.config.num_moe_experts
            )

        self._stage = PipelineStage(hf_model, bridge, head, fused=fused, recompute=config.activation_checkpointing)
        self._model = self._stage.model.to(dims.device).requires_grad_(not frozen and config.lora is None)
        parameters = load_parameters(self._model, bridge, self._stored)
        self.catalog = ParameterCatalog(parameters, bridge)
        if sum(math.prod(spec.shape) for spec in self.catalog.holders) != hf_model.num_parameters():
            raise refusal(hf_model.config, "mbridge leaves out some of its tensors, such as biases")

        if config.lora is not None and not frozen:
            self.adapter_config = adapter_config_for(self.family, config.lora, head)
            lora = MegatronLoRA(self._model, parameters, bridge, hf_model, self.adapter_config)
            self._lora = lora
            scalar_head = [parameter for parameter in parameters if parameter.spec.has_hf_name]
            parameters = scalar_head + lora.parameters
            for parameter in parameters:
                parameter.tensor.requires_grad_()
            self.catalog = ParameterCatalog(parameters, bridge)

        self._optimizer = None
        self._pending_save: Future[None] | None = None
        if not frozen:
            settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
            self._model = DistributedDataParallel(bridge.config, settings, self._model)
            self._optimizer = MegatronOptimizer(self._model, parameters, config)

    @override
    def optim_step(self, learning_rate: float) -> float:
        assert self._optimizer is not None
        if self._pending_save is not None:  # It writes the optimizer's own tensors, and no copy of them.
            wait([self._pending_save])
        return self._optimizer.step(learning_rate)

    @override
    def save(self, folder: Path) -> Future[None]:
        assert self._optimizer is not None
        tensors = checkpoint.tensors_to_save(self._optimizer, self._host_copy.readable)
        self._pending_save = self._dims.checkpoint_thread.submit(checkpoint.save, tensors, folder)
        return self._pending_save

    @override
    def load(self, folder: Path) -> None:
        assert self._optimizer is not None
        checkpoint.load(self._optimizer, folder)

    @override
    def export_weights(self) -> Iterator[NamedTensor]:
        trained = self.catalog.gather(lambda parameter: parameter.tensor.data, torch.bfloat16, self._dims.device)
        if self._lora is not None:
            for name, tensor in trained:
                yield named(peft_name(name), tensor)
            return
        untrained = set(self._stored.names)  # Such as a router's bias or a draft layer.
        if self._drops_head:
            untrained.discard("lm_head.weight")
        for name, tensor in trained:
            untrained.discard(name)
            yield named(name, tensor)
        for name in sorted(untrained):
            yield named(name, self._stored[name])

    @override
    def offload(self) -> None:
        if self._optimizer is not None:  # The gradient is zero between steps, so its buffers are only freed.
            self._model.offload_grad_buffers(synchronize=False, empty_cache=False)
        super().offload()

    @override
    def onload(self) -> None:
        super().onload()
        if self._optimizer is not None:
            self._model.restore_grad_buffers(synchronize=False)

    @override
    def _state_tensors(self) -> Iterator[Tensor]:
        yield from self._model.parameters()
        if self._optimizer is not None:
            for held in self._optimizer.ranges:
                yield from held.state.values()

    @override
    def _run_micro_batches(self, batch: Batch, loss_gradient: LossGradient | None) -> BatchOutput:
        budget = self._dims.micro_batch_tokens(self._config)
        micro_batches = MicroBatches(
            batch, self._dims, budget=budget, mixture=self._mixture, sequence_parallel=self._config.tensor_parallel
        )

        def last_stage_loss(micro_batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            scores, entropies = self._stage.scores(hidden, micro_batch)
            micro_batches.record(micro_batch, scores, entropies)
            unused_token_count = torch.zeros((), dtype=torch.int)
            if loss_gradient is None:
                return scores.sum(), unused_token_count, None
            return micro_batch.surrogate_loss(scores, entropies, loss_gradient), unused_token_count, None

        def forward_step(waiting: Iterator[MicroBatch], _: Any) -> Any:
            micro_batch = next(waiting)
            return self._stage.hidden(micro_batch), functools.partial(last_stage_loss, micro_batch)

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=self._model,
            num_microbatches=len(micro_batches),
            seq_length=budget,
            micro_batch_size=1,
            forward_only=loss_gradient is None,
        )
        return micro_batches.output()
