"""AdamW on fp32 master weights, of which the model computes with the bf16 rounding, or with the quantized values."""

import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longrein.trainer.backends.fsdp import checkpoint
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.backends.torch_common.quantization import QuantizedParameters
from longrein.trainer.config import BackendConfig


class FsdpOptimizer:
    """The master weights and AdamW's state for some sharded parameters, and their checkpoints."""

    def __init__(
        self,
        parameters: dict[str, Any],
        config: BackendConfig,
        dims: ParallelDims,
        quantized: QuantizedParameters | None = None,
    ) -> None:
        self._parameters = parameters
        self._quantized = quantized
        self._dims = dims
        self._max_grad_norm = config.max_grad_norm
        self._pending_save: Future[None] | None = None
        self.masters = parameters  # In bf16, FSDP rounds as it gathers.
        if dims.compute_dtype(config) == torch.float32 or quantized is not None:
            self.masters = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        if quantized is not None:
            for name, master in self.masters.items():
                quantized.start_masters(name, master.to_local())

        # An operation on many tensors at once needs them to be divided among the same ranks.
        masters_by_mesh: dict[Any, list[Any]] = {}
        for master in self.masters.values():
            masters_by_mesh.setdefault(master.device_mesh, []).append(master)
        groups = [{"params": masters} for masters in masters_by_mesh.values()]
        self._adam = torch.optim.AdamW(groups, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        for master in self.masters.values():
            self._adam.state[master] = {  # Made now, so that a checkpoint has something to load into.
                "step": torch.zeros((), device=master.to_local().device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
        self._round_into_parameters()

    def configure(self, *, betas: tuple[float, float], eps: float, weight_decay: float, max_grad_norm: float) -> None:
        """Set the settings for the steps from now on."""
        self._max_grad_norm = max_grad_norm
        for group in self._adam.param_groups:
            group.update(betas=betas, eps=eps, weight_decay=weight_decay)

    def reset(self) -> None:
        """Keep the weights, and forget the steps that led to them."""
        for master in self.masters.values():
            for state in self._adam.state[master].values():
                state.zero_()

    def step(self, learning_rate: float) -> float:
        """Clip, apply and clear the gradient, and return its norm. One that is not finite is only cleared."""
        if self._pending_save is not None:
            wait([self._pending_save])
        for name, parameter in self._parameters.items():
            self.masters[name].grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        groups = self._adam.param_groups
        norm = math.hypot(*(_gradient_norm(group["params"]) for group in groups))
        if math.isfinite(norm):
            for group in groups:
                group["lr"] = learning_rate
                if norm > self._max_grad_norm:
                    torch.nn.utils.clip_grads_with_norm_(group["params"], self._max_grad_norm, torch.tensor(norm))
            self._adam.step()
            self._round_into_parameters()
        for name, parameter in self._parameters.items():
            parameter.grad = None
            self.masters[name].grad = None
        return norm

    def tensors(self) -> dict[str, Tensor]:
        """Return the master weights and AdamW's moments, under their names in a checkpoint."""
        tensors: dict[str, Tensor] = {}
        for name, master in self.masters.items():
            tensors[f"{name}:master"] = master
            tensors[f"{name}:exp_avg"] = self._adam.state[master]["exp_avg"]
            tensors[f"{name}:exp_avg_sq"] = self._adam.state[master]["exp_avg_sq"]
        return tensors

    def save(self, folder: Path, readable: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Future[None]:
        """Write the state in the background. The next step waits for that, so no copy is needed.

        `readable` gives each tensor's values, which are on the host if the model is offloaded.
        """
        state = self._checkpoint_state(readable)
        self._pending_save = self._dims.checkpoint_thread.submit(checkpoint.save, state, folder, self._dims)
        return self._pending_save

    def files_to_load(self, folder: Path) -> list[Path]:
        """List the files that hold some of this rank's slices."""
        return checkpoint.files_with(self._checkpoint_state(lambda tensor: tensor), folder)

    def load(self, folder: Path) -> None:
        """Read the state that any layout saved."""
        state = self._checkpoint_state(lambda tensor: tensor)
        checkpoint.load(state, folder, self._dims)
        for master in self.masters.values():
            self._adam.state[master]["step"].fill_(float(state["updates"]))
        self._round_into_parameters()

    @torch.no_grad()
    def _round_into_parameters(self) -> None:
        if self.masters is not self._parameters:
            for name, master in self.masters.items():
                self._parameters[name].to_local().copy_(master.to_local().bfloat16())
                if self._quantized is not None:
                    self._quantized.round(name, self._parameters[name].to_local())

    def _checkpoint_state(self, readable: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return views of all that a checkpoint holds."""
        state = {name: readable(tensor).detach() for name, tensor in self.tensors().items()}
        any_master = next(iter(self.masters.values()))  # All have had the same number of updates.
        state["updates"] = self._adam.state[any_master]["step"].cpu().clone()[None]
        return state


def _gradient_norm(masters: list[Any]) -> float:
    norm: Any = torch.nn.utils.get_total_norm([master.grad for master in masters])
    return float(norm.full_tensor())
