"""A policy on megatron-core's pipeline schedules, DDP and distributed optimizer."""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from longrein.models.tree_attention import empty_model
from longrein.trainer.backends import lora
from longrein.trainer.backends.base import Head, LossFunction, Output
from longrein.trainer.backends.megatron import checkpoint
from longrein.trainer.backends.megatron.adapters import add_adapters
from longrein.trainer.backends.megatron.bridge import bridge_for, refusal
from longrein.trainer.backends.megatron.optimizer import Optimizer
from longrein.trainer.backends.megatron.slots import Catalogue, load_slots
from longrein.trainer.backends.megatron.stage import HAS_ENGINE, Stage
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.trainer.backends.passes import Pass, Passes
from longrein.trainer.backends.tensors import Stored, named
from longrein.trainer.config import BackendConfig
from longrein.trainer.targets import Batch
from longrein.weights.local_checkpoint import NamedTensor


class MegatronBackend:
    obstacle = None

    def __init__(
        self, folder: Path, config: BackendConfig, world: ParallelDims, head: Head = "tokens", *, frozen: bool = False
    ) -> None:
        self._config, self._world, self._stored = config, world, Stored(folder)
        _form_groups(config)
        source, adapted = empty_model(folder, scalar=head == "scalar"), None if frozen else config.lora
        # Transformer Engine fuses a norm into the layer after it, so an adapter would not see that layer's input.
        fused = world.device.type == "cuda" and not adapted and HAS_ENGINE
        bridge = bridge_for(source.config, world.dtype(config), fused=fused)
        self._stage = Stage(source, bridge, head, fused=fused, recompute=config.activation_checkpointing)
        self._model = self._stage.model.to(world.device).requires_grad_(not (frozen or adapted))
        self._experts = source.config.num_hidden_layers * bool(count := bridge.config.num_moe_experts), count or 0
        slots = load_slots(self._model, bridge, self._stored)
        self.catalogue = Catalogue(slots, bridge)
        if sum(math.prod(shape.whole) for shape in self.catalogue.holders) != source.num_parameters():
            raise refusal(source.config, "mbridge leaves out some of its tensors, such as biases")
        self._drops_head = head == "scalar" or source.config.tie_word_embeddings
        self.adapter = lora.add_adapter(source, adapted, head) if adapted else None
        if self.adapter is not None:
            added = add_adapters(self._model, slots, bridge, source, self.adapter)
            for slot in (slots := [slot for slot in slots if slot.shape.ours] + added):  # With a scalar head.
                slot.tensor.requires_grad_()
            self.catalogue = Catalogue(slots, bridge)
        self._optimizer, self._saving = None, list[Future[None]]()
        if not frozen:
            settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
            self._model = DistributedDataParallel(bridge.config, settings, self._model)
            self._optimizer = Optimizer(self._model, slots, config)

    @torch.no_grad()
    def forward(self, batch: Batch) -> Output:
        return self._run(batch, None)

    def forward_base(self, batch: Batch) -> Output:
        with lora.adapter_off(self._model):
            return self.forward(batch)

    def forward_backward(self, batch: Batch, loss: LossFunction) -> Output:
        return self._run(batch, loss)

    def optim_step(self, learning_rate: float) -> float:
        assert self._optimizer is not None
        wait(self._saving)
        return self._optimizer.step(learning_rate)

    def save(self, folder: Path) -> Future[None]:
        assert self._optimizer is not None
        self._saving = [self._world.writing.submit(checkpoint.save, self._optimizer, folder)]
        return self._saving[0]

    def load(self, folder: Path) -> None:
        assert self._optimizer is not None
        checkpoint.load(self._optimizer, folder)

    def export_weights(self) -> Iterator[NamedTensor]:
        left = set(self._stored.names) - ({"lm_head.weight"} if self._drops_head else set())
        for name, tensor in self.catalogue.gathered(lambda slot: slot.tensor.data, torch.bfloat16, self._world.device):
            left.discard(name)
            yield named(name if self.adapter is None else lora.saved_name(name), tensor)
        if self.adapter is None:  # What is not trained, such as a router's bias or a draft layer, is passed on.
            yield from (named(name, self._stored[name]) for name in sorted(left))

    def _run(self, batch: Batch, loss: LossFunction | None) -> Output:
        config = self._config
        passes = Passes(batch, self._world, config.micro_batch_tokens, self._experts, config.tensor_parallel)

        def finish(one: Pass, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
            scores, entropies = self._stage.scores(hidden, one)
            passes.record(one, scores, entropies)
            total = loss(scores, entropies, one.targets) if loss and len(scores) else scores.sum()
            return total, torch.zeros((), dtype=torch.int), None  # Megatron's count of tokens goes unused.

        def begin(waiting: Iterator[Pass], _: Any) -> Any:
            return self._stage.hidden(one := next(waiting)), functools.partial(finish, one)

        get_forward_backward_func()(
            forward_step_func=begin,
            data_iterator=iter(passes),
            model=self._model,
            num_microbatches=len(passes),
            seq_length=config.micro_batch_tokens,
            micro_batch_size=1,
            forward_only=loss is None,
        )
        return passes.output()


def _form_groups(config: BackendConfig) -> None:
    """Its ranks are in the same order as `ParallelDims` has them. An expert is never split."""
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            config.tensor_parallel,
            config.pipeline_parallel,
            context_parallel_size=config.context_parallel,
            expert_model_parallel_size=config.expert_parallel,
            expert_tensor_parallel_size=1,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
