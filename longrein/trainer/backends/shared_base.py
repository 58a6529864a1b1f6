"""One frozen model, and any number of LoRA adapters that train on it. Each has its own gradient and optimizer."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from longrein.models.lora import MultiLoRA
from longrein.trainer.backends import lora
from longrein.trainer.backends.base import LossFunction, Output
from longrein.trainer.backends.fsdp import FsdpBackend
from longrein.trainer.backends.optimizer import Optimizer
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.trainer.backends.tensors import named
from longrein.trainer.config import BackendConfig, Lora
from longrein.trainer.targets import Batch
from longrein.types.errors import LongreinError
from longrein.weights.local_checkpoint import NamedTensor


class SharedBase(FsdpBackend):
    """FSDP divides it among the ranks. Its adapters are small, so every rank holds them whole."""

    def __init__(self, folder: Path, config: BackendConfig, world: ParallelDims) -> None:
        if config.backend != "fsdp" or config.tensor_parallel > 1:
            raise LongreinError('Adapters share a base only with trainer.backend = "fsdp" and tensor_parallel = 1.')
        super().__init__(folder, config, world, frozen=True, rounded=False)  # Engines hold it as it is in its files.
        self.world, self.dtype, self.adaptable = world, world.dtype(config), MultiLoRA(self._model)
        self.modules = lora.adaptable_modules(self._model)
        head = self._model.get_output_embeddings()
        self.head = next(name for name, layer in self.adaptable.layers.items() if layer is head)

    def run(
        self, batch: Batch, loss: LossFunction | None, config: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> Output:
        """With an adapter, given as peft's config and tensors."""
        adapter = self.adaptable.adapter_of(config, tensors)
        self._scorer.head_adapter = adapter.get(self.head)
        try:
            with self.adaptable.wearing(adapter), torch.set_grad_enabled(loss is not None):
                return self._run(batch, loss)
        except BaseException:
            self._scorer.reset_iter_state()  # So that the other adapters can go on.
            raise
        finally:
            self._scorer.head_adapter = None


class AdapterPolicy:
    def __init__(self, base: SharedBase, settings: Lora, config: BackendConfig, seed: int) -> None:
        """`settings.modules` may name the base's head. Only the optimizer's keys of `config` count."""
        self._base, self.obstacle = base, base.obstacle
        chosen = lora.settings_of(settings, base.modules, base.head.rpartition(".")[2])
        self.adapter: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", **chosen}
        self._shapes: dict[str, tuple[int, int]] = {}
        for layer in base.adaptable.layers:
            if layer.rpartition(".")[2] in chosen["target_modules"]:
                self._shapes |= base.adaptable.shapes(layer, settings.rank)
        values, generator = torch.zeros(sum(map(math.prod, self._shapes.values()))), torch.Generator().manual_seed(seed)
        for name, factor in self._factors(values).items():
            if ".lora_A." in name:  # From the same distribution as peft's.
                factor.uniform_(-(bound := factor.shape[1] ** -0.5), bound, generator=generator)
        # All the factors are one tensor, so that a step and its sum over the ranks are each one operation.
        self._flat = DTensor.from_local(values.to(base.world.device), base.world.shards, [Replicate()])
        self.optimizer = Optimizer({"adapter": self._flat}, config, base.dtype)
        self._saving: list[Future[None]] = []

    @property
    def has_gradient(self) -> bool:
        return self._flat.grad is not None

    def forward(self, batch: Batch) -> Output:
        return self._base.run(batch, None, self.adapter, self._factors(self._flat.to_local().to(self._base.dtype)))

    def forward_base(self, batch: Batch) -> Output:
        return self._base.forward(batch)

    def forward_backward(self, batch: Batch, loss: LossFunction) -> Output:
        """If it fails, it adds nothing."""
        values = self._flat.to_local().detach().requires_grad_()
        output = self._base.run(batch, loss, self.adapter, self._factors(values.to(self._base.dtype)))
        gradient = torch.zeros_like(values) if values.grad is None else values.grad
        dist.all_reduce(gradient)
        added = DTensor.from_local(gradient, self._flat.device_mesh, [Replicate()])
        self._flat.grad = added if self._flat.grad is None else self._flat.grad + added
        return output

    def optim_step(self, learning_rate: float) -> float:
        wait(self._saving)
        return self.optimizer.step(learning_rate)

    def save(self, folder: Path) -> Future[None]:
        self._saving = [self._base.world.writing.submit(self.optimizer.save, folder, self._base.world)]
        return self._saving[0]

    def load(self, folder: Path) -> None:
        self.optimizer.load(folder)

    def export_weights(self) -> Iterator[NamedTensor]:
        yield from (named(*each) for each in self._factors(self._flat.to_local().bfloat16()).items())

    def _factors(self, values: Tensor) -> dict[str, Tensor]:
        parts = values.split([math.prod(shape) for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}
