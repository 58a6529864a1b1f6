"""A policy on torch's FSDP2. One process is a world of one."""

import re
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from longrein.models.tree_attention import tree_unsupported_reason
from longrein.trainer.backends import attention, experts, lora
from longrein.trainer.backends.base import Head, LossFunction, Output
from longrein.trainer.backends.optimizer import Optimizer
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.trainer.backends.passes import Passes
from longrein.trainer.backends.scorer import Scorer
from longrein.trainer.backends.sharding import read_model, shard
from longrein.trainer.backends.tensors import Stored, named
from longrein.trainer.config import BackendConfig
from longrein.trainer.targets import Batch
from longrein.types.errors import LongreinError
from longrein.weights.local_checkpoint import NamedTensor

_OTHER_PARTS = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|mtp)\.")
"""What a checkpoint may have beside the language model, which is all that is loaded. It is passed on as it is."""


class FsdpBackend:
    def __init__(
        self,
        folder: Path,
        config: BackendConfig,
        world: ParallelDims,
        head: Head = "tokens",
        *,
        frozen: bool = False,
        rounded: bool = True,
    ) -> None:
        self._folder, self._config, self._world = folder, config, world
        dtype = world.dtype(config)
        self._model = read_model(folder, head, dtype).requires_grad_(not frozen)
        self.obstacle = tree_unsupported_reason(self._model)
        if self.obstacle is None:
            self._model.set_attn_implementation(attention.NAME)
        elif config.context_parallel > 1:
            raise LongreinError(f"{self.obstacle}, so its tokens cannot be split. Set trainer.context_parallel = 1.")
        self.adapter = lora.add_adapter(self._model, config.lora, head) if config.lora and not frozen else None
        self._routers: list[Any] = []
        self._experts = 0, 0
        for name, module in self._model.named_modules():
            if experts.is_router(module) and (layer := re.search(r"layers\.(\d+)\.", name)):
                experts.steer(module, int(layer[1]))
                self._routers.append(module)
                self._experts = self._model.config.get_text_config().num_hidden_layers, len(module.weight)
        self._scorer: Any = Scorer(self._model, head)
        shard(self._scorer, config, world, dtype)
        self.trained = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        self._optimizer = None if frozen else Optimizer(self.trained, config, dtype)
        self._saving: list[Future[None]] = []
        if frozen and rounded:  # As version 0 is, so that a policy starts with no KL from its reference.
            for parameter in self._model.parameters():
                parameter.to_local().copy_(parameter.to_local().bfloat16())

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
        self._saving = [self._world.writing.submit(self._optimizer.save, folder, self._world)]
        return self._saving[0]

    def load(self, folder: Path) -> None:
        assert self._optimizer is not None
        self._optimizer.load(folder)

    def export_weights(self) -> Iterator[NamedTensor]:
        if self.adapter is not None:
            yield from (named(lora.saved_name(name), self._whole(each)) for name, each in self.trained.items())
            return
        tied = {name for name, _ in self._model.named_parameters(remove_duplicate=False)} - set(self.trained)
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self._model.state_dict().items():
            if name not in tied:
                modules.setdefault(name.rpartition(".")[0], {})[name] = tensor
        exported = set()
        for tensors in modules.values():
            whole = {name: self._whole(tensor) for name, tensor in tensors.items()}
            # transformers fuses some tensors as it loads them, such as a layer's experts. Engines want them apart.
            for name, tensor in revert_weight_conversion(self._model, whole).items():
                exported.add(name)
                yield named(name, tensor)
        if not any(map(_OTHER_PARTS.search, exported)):
            stored = Stored(self._folder)
            yield from (named(name, stored[name]) for name in filter(_OTHER_PARTS.search, stored.names))

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        rounded: Any = tensor.detach().to(self._world.device, torch.bfloat16)
        whole: Tensor = rounded.full_tensor()
        return whole

    def _run(self, batch: Batch, loss: LossFunction | None) -> Output:
        passes = Passes(batch, self._world, None if self.obstacle else self._config.micro_batch_tokens, self._experts)
        for one in passes:
            for router in self._routers:
                router.following = one.routing
            inputs = {"input_ids": one.tokens, "position_ids": one.depths} | (
                {} if self.obstacle else {"tree": one.attention}
            )
            scores, entropies = self._scorer(one.positions, one.targets, **inputs)
            if loss is not None:
                (loss(scores, entropies, one.targets) if len(scores) else scores.sum()).backward()
            passes.record(one, scores, entropies)
        self._scorer.reshard()
        return passes.output()
