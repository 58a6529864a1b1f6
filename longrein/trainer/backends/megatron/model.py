"""A model on megatron-core's pipeline schedules, DDP and distributed optimizer."""

import functools
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from typing_extensions import override

from longrein.models.adapters.base import model_adapter_for
from longrein.models.files import ModelFiles
from longrein.models.lora import AttachedLoRA, target_layers
from longrein.models.recurrence.layers import use_tree_recurrence
from longrein.models.tree_attention import SCALAR_HEAD, empty_model
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.megatron import checkpoint
from longrein.trainer.backends.megatron.catalog import ParameterCatalog
from longrein.trainer.backends.megatron.config import MegatronBackend
from longrein.trainer.backends.megatron.export import MegatronExport
from longrein.trainer.backends.megatron.loading import load_stage
from longrein.trainer.backends.megatron.optimizer import MegatronOptimizer
from longrein.trainer.backends.megatron.parameters import ParameterSpec, parameter_spec
from longrein.trainer.backends.megatron.stage import PipelineStage
from longrein.trainer.backends.megatron.stored_model import StoredModel
from longrein.trainer.backends.torch_common.adapter_config import adapter_config_for
from longrein.trainer.backends.torch_common.micro_batches import MicroBatch, MicroBatches
from longrein.trainer.backends.torch_common.model import TorchModel
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.quantization import QuantizedParameters, is_served_quantized
from longrein.trainer.backends.torch_common.routing import MixtureShape
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.trainer.config import BackendConfig
from longrein.trainer.layouts import experts_of
from longrein.weights.quantize import master_weights


class MegatronModel(TorchModel):
    """A transformers model that megatron-core spreads over the ranks. This rank holds its part of one stage."""

    def __init__(self, folder: Path, config: BackendConfig, dims: ParallelDims, *, head: Head, frozen: bool) -> None:
        self._config = config
        self._dims = dims
        masters = master_weights(ModelFiles(folder)).folder
        hf_model = empty_model(masters, torch.float32, scalar=head == "scalar")
        self._text_config = hf_model.config.get_text_config()
        config.check_layout(self._text_config.to_dict())
        self.family = model_adapter_for(hf_model)
        self._stored = StoredModel(masters, hf_model)
        if config.lora is not None and not frozen:
            self.adapter_config = adapter_config_for(self.family, config.lora, head)
        specs = _parameter_specs(hf_model, self.adapter_config)

        megatron_config = _megatron_config(self._text_config, config, dims.compute_dtype(config))
        self._mixture = None
        if megatron_config.num_moe_experts:
            self._mixture = MixtureShape(
                layers=self._text_config.num_hidden_layers, experts=megatron_config.num_moe_experts
            )
        self._stage = PipelineStage(self.family, megatron_config, head, recompute=config.activation_checkpointing)
        use_tree_recurrence(self._stage, dims.device)
        self._stage.requires_grad_(not frozen and config.lora is None)
        self._lora = None if self.adapter_config is None else AttachedLoRA(hf_model, self.adapter_config)
        self._stage.allocate(dims.device)
        parameters = load_stage(self._stage, specs, self._stored)
        quantized = None
        if is_served_quantized(folder, head):
            parts = {held.spec.name: held.spec.part_indices(held.part, held.parts) for held in parameters}
            quantized = QuantizedParameters(folder, self._stored.pretrained, parts)
            for parameter in parameters:
                quantized.round(parameter.spec.name, parameter.tensor.data)
        if self._lora is not None:
            parameters = [parameter for parameter in parameters if _belongs_to_adapter(parameter.spec.name)]
            for parameter in parameters:
                parameter.tensor.requires_grad_()
        self.catalog = ParameterCatalog(parameters, self._stored)
        self._export = MegatronExport(
            parameters, self.catalog, self._stored, device=dims.device, is_adapter=self._lora is not None
        )

        self._model: Any = self._stage
        self._optimizer = None
        self._pending_save: Future[None] | None = None
        if not frozen:
            settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
            self._model = DistributedDataParallel(megatron_config, settings, self._stage)
            self._optimizer = MegatronOptimizer(self._model, parameters, config, self._stored, quantized)
            if config.draft_head and head == "tokens":
                self._add_draft_head(folder, config)

    @override
    def _apply_gradient(self, learning_rate: float) -> float:
        assert self._optimizer is not None
        if self._pending_save is not None:  # It writes the optimizer's own tensors, and no copy of them.
            wait([self._pending_save])
        return self._optimizer.step(learning_rate)

    @override
    def _save_state(self, folder: Path) -> Future[None]:
        assert self._optimizer is not None
        tensors = checkpoint.tensors_to_save(self._optimizer, self._host_copy.readable)
        self._pending_save = self._dims.checkpoint_thread.submit(checkpoint.save, tensors, folder)
        return self._pending_save

    @override
    def _load_state(self, folder: Path) -> None:
        assert self._optimizer is not None
        checkpoint.load(self._optimizer, folder, self._text_config)

    @override
    def _files_of_state(self, folder: Path) -> list[Path]:
        assert self._optimizer is not None
        return checkpoint.files_with(self._optimizer, folder, self._text_config)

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
        draft = None if loss_gradient is None else self._draft
        matrices = None if draft is None else self._stage.shared_matrices()

        def last_stage_loss(micro_batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            states = self._stage.last_states(hidden)
            if draft is not None and matrices is not None:
                draft.accumulate(micro_batch, states, matrices, len(batch.tokens))
            scores, entropies = self._stage.scores(states, micro_batch)
            micro_batches.record(micro_batch, scores, entropies)
            unused_token_count = torch.zeros((), dtype=torch.int)
            if loss_gradient is None:
                return scores.sum(), unused_token_count, None
            return micro_batch.surrogate_loss(scores, entropies, loss_gradient), unused_token_count, None

        def forward_step(waiting: Iterator[MicroBatch], _: Any) -> Any:
            micro_batch = next(waiting)
            return self._stage(micro_batch), functools.partial(last_stage_loss, micro_batch)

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


def _megatron_config(text_config: Any, config: BackendConfig, dtype: torch.dtype) -> TransformerConfig:
    """Return what Megatron's schedules, token dispatcher and DDP need to know. They build no layer from it."""
    assert isinstance(config.backend, MegatronBackend)
    return TransformerConfig(
        num_layers=config.pipeline_parallel,  # It wants stages of equal length, and the number is not used.
        hidden_size=text_config.hidden_size,
        num_attention_heads=text_config.num_attention_heads,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=config.tensor_parallel,
        sequence_parallel=config.tensor_parallel > 1,
        context_parallel_size=config.context_parallel,
        pipeline_model_parallel_size=config.pipeline_parallel,
        variable_seq_lengths=True,
        batch_p2p_comm=False,
        calculate_per_token_loss=True,  # With it nothing is averaged, and our loss is a plain sum.
        expert_model_parallel_size=config.expert_parallel,
        expert_tensor_parallel_size=1,
        num_moe_experts=experts_of(text_config.to_dict()) or None,
        moe_router_topk=getattr(text_config, "num_experts_per_tok", 1),
        moe_router_pre_softmax=True,  # Its routers are not used, but it would refuse a choice of one expert.
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        moe_permute_fusion=config.backend.transformer_engine,
        add_bias_linear=False,
    )


def _parameter_specs(hf_model: Any, adapter_config: dict[str, Any] | None) -> dict[str, ParameterSpec]:
    """Describe each parameter of a model that is not yet divided, and of the adapter that it is to get."""
    shapes = {name: parameter.shape for name, parameter in hf_model.named_parameters()}
    if adapter_config is not None:
        for name, layer in target_layers(hf_model, adapter_config).items():
            shapes[f"{name}.lora_A.weight"] = (adapter_config["r"], layer.in_features)
            shapes[f"{name}.lora_B.weight"] = (layer.out_features, adapter_config["r"])
    text_config = hf_model.config.get_text_config()
    return {name: parameter_spec(name, shape, text_config) for name, shape in shapes.items()}


def _belongs_to_adapter(name: str) -> bool:
    return ".lora_" in name or name == SCALAR_HEAD
