"""One frozen model, and any number of LoRA adapters that train on it. Each has its own gradient and optimizer."""

import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from typing_extensions import override

from longrein.models.lora import LoRAWeights, MultiLoRA, factor_shapes, target_layers
from longrein.trainer.backends.fsdp.model import FsdpModel
from longrein.trainer.backends.fsdp.optimizer import FsdpOptimizer
from longrein.trainer.backends.shared_base import LoRATargets, SharedBase, SharedBaseAdapter
from longrein.trainer.backends.torch_common.adapter_config import adapter_config_for
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.tensors import named
from longrein.trainer.batch import Batch, BatchOutput, LossGradient
from longrein.trainer.config import BackendConfig, Lora
from longrein.types.errors import LongreinError
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE
from longrein.weights.local_checkpoint import NamedTensor


class FsdpSharedBase(SharedBase):
    """A frozen model that FSDP divides among the ranks. Its adapters are small, so every rank holds them whole."""

    def __init__(self, folder: Path, config: BackendConfig, dims: ParallelDims) -> None:
        if config.tensor_parallel > 1:
            raise LongreinError("Adapters share a base only with trainer.tensor_parallel = 1.")
        self.config = config
        self.dims = dims
        self.model = FsdpModel(folder, config, dims, frozen=True, rounded=False)
        self.multi_lora = MultiLoRA(self.model.family.model)
        self._last_read: dict[tuple[Path, int], dict[str, LoRAWeights]] = {}

        head = self.model.family.model.get_output_embeddings()
        self._head_name = next(name for name, layer in self.multi_lora.layers.items() if layer is head)
        targets = frozenset(self.model.family.lora_modules())
        attention = {
            name.rpartition(".")[2] for name in self.multi_lora.layers if "attn" in name or "attention" in name
        }
        self.modules = LoRATargets(
            attention=targets & attention, mlp=targets - attention, head=self._head_name.rpartition(".")[2]
        )

    @override
    def new_adapter(self, lora: Lora, seed: int) -> "FsdpAdapter":
        return FsdpAdapter(self, lora, seed)

    @override
    def forward(self, batch: Batch, adapter_folder: Path | None) -> BatchOutput:
        with self.activate({} if adapter_folder is None else self._read_adapter(adapter_folder)):
            return self.model.forward(batch)

    @contextmanager
    def activate(self, adapter: Mapping[str, LoRAWeights]) -> Iterator[None]:
        """Apply an adapter in the block. If the block fails, the base is left fit for the other adapters."""
        scorer = self.model.scorer
        scorer.head_adapter = adapter.get(self._head_name)
        try:
            with self.multi_lora.activate(adapter):
                yield
        except BaseException:
            scorer.reset_iter_state()
            raise
        finally:
            scorer.head_adapter = None

    def _read_adapter(self, folder: Path) -> dict[str, LoRAWeights]:
        key = (folder, folder.stat().st_mtime_ns)  # A folder may be saved anew.
        if key not in self._last_read:
            dtype = self.dims.compute_dtype(self.config)
            tensors = safetensors.torch.load_file(folder / ADAPTER_FILE)
            on_device = {name: tensor.to(self.dims.device, dtype) for name, tensor in tensors.items()}
            config = json.loads((folder / ADAPTER_CONFIG).read_text())
            self._last_read = {key: self.multi_lora.adapter_of(config, on_device)}
        return self._last_read[key]


class FsdpAdapter(SharedBaseAdapter):
    """An adapter whose factors are all one flat tensor, so that a step or a sum over the ranks is one operation."""

    adapter_config: dict[str, Any]

    def __init__(self, base: FsdpSharedBase, lora: Lora, seed: int) -> None:
        self._base = base
        family = base.model.family
        self.tree_unsupported_reason = base.model.tree_unsupported_reason
        self.adapter_config = adapter_config_for(family, lora, "tokens", optional_modules=[base.modules.head])
        self._shapes: dict[str, tuple[int, int]] = {}
        for name, layer in target_layers(family.model, self.adapter_config).items():
            self._shapes |= factor_shapes(name, layer, lora.rank)

        values = torch.zeros(sum(map(math.prod, self._shapes.values())))
        generator = torch.Generator().manual_seed(seed)
        for name, factor in self._factors(values).items():
            if ".lora_A." in name:
                bound = factor.shape[1] ** -0.5  # As in peft.
                factor.uniform_(-bound, bound, generator=generator)
        self._flat = DTensor.from_local(values.to(base.dims.device), base.dims.shards, [Replicate()])
        self._optimizer = FsdpOptimizer({"adapter": self._flat}, base.config, base.dims)

    @property
    @override
    def has_gradient(self) -> bool:
        return self._flat.grad is not None

    @override
    def forward(self, batch: Batch) -> BatchOutput:
        with self._base.activate(self._weights(self._flat.to_local())):
            return self._base.model.forward(batch)

    @override
    def forward_base(self, batch: Batch) -> BatchOutput:
        return self._base.forward(batch, None)

    @override
    def forward_backward(self, batch: Batch, loss_gradient: LossGradient) -> BatchOutput:
        values = self._flat.to_local().detach().requires_grad_()
        with self._base.activate(self._weights(values)):
            output = self._base.model.forward_backward(batch, loss_gradient)
        gradient = torch.zeros_like(values) if values.grad is None else values.grad
        dist.all_reduce(gradient)
        added = DTensor.from_local(gradient, self._flat.device_mesh, [Replicate()])
        self._flat.grad = added if self._flat.grad is None else self._flat.grad + added
        return output

    @override
    def configure_optimizer(
        self, *, betas: tuple[float, float], eps: float, weight_decay: float, max_grad_norm: float
    ) -> None:
        self._optimizer.configure(betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm)

    @override
    def reset_optimizer(self) -> None:
        self._optimizer.reset()

    @override
    def optim_step(self, learning_rate: float) -> float:
        return self._optimizer.step(learning_rate)

    @override
    def save(self, folder: Path) -> Future[None]:
        return self._optimizer.save(folder)

    @override
    def load(self, folder: Path) -> None:
        self._optimizer.load(folder)

    @override
    def export_weights(self) -> Iterator[NamedTensor]:
        for name, factor in self._factors(self._flat.to_local().bfloat16()).items():
            yield named(name, factor)

    def _weights(self, values: Tensor) -> dict[str, LoRAWeights]:
        dtype = self._base.dims.compute_dtype(self._base.config)
        return self._base.multi_lora.adapter_of(self.adapter_config, self._factors(values.to(dtype)))

    def _factors(self, values: Tensor) -> dict[str, Tensor]:
        """Return views of a flat tensor, by the factors' names in peft's files."""
        parts = values.split([math.prod(shape) for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}
