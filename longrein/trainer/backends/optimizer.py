"""AdamW on fp32 master weights, of which the model computes with the bf16 rounding."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longrein.trainer.backends import checkpoint
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.trainer.config import BackendConfig


class Optimizer:
    def __init__(self, parameters: dict[str, Any], config: BackendConfig, dtype: torch.dtype) -> None:
        self._parameters, self._max_norm = parameters, config.max_grad_norm
        self.masters = parameters  # In bf16, FSDP rounds as it gathers.
        if dtype == torch.float32:
            self.masters = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        # An operation on many tensors at once needs them to be divided among the same ranks.
        meshes = dict.fromkeys(master.device_mesh for master in self.masters.values())
        groups = [{"params": [each for each in self.masters.values() if each.device_mesh == mesh]} for mesh in meshes]
        self._adam = torch.optim.AdamW(groups, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        for master in self.masters.values():
            # Made now, so that a checkpoint has something to load into.
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            self._adam.state[master] = {"step": torch.zeros((), device=master.to_local().device), **moments}
        self._round()

    def tune(self, betas: tuple[float, float], eps: float, weight_decay: float, max_norm: float) -> None:
        """For the steps from now on."""
        self._max_norm = max_norm
        for group in self._adam.param_groups:
            group.update(betas=betas, eps=eps, weight_decay=weight_decay)

    def restart(self) -> None:
        """Keeps the weights, and forgets the steps that led to them."""
        for master in self.masters.values():
            for state in self._adam.state[master].values():
                state.zero_()

    def step(self, learning_rate: float) -> float:
        for name, parameter in self._parameters.items():
            self.masters[name].grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        groups = self._adam.param_groups
        norms: list[Any] = [torch.nn.utils.get_total_norm([each.grad for each in group["params"]]) for group in groups]
        norm = math.hypot(*(float(each.full_tensor()) for each in norms))
        if math.isfinite(norm):
            for group in groups:
                group["lr"] = learning_rate
                if norm > self._max_norm:
                    torch.nn.utils.clip_grads_with_norm_(group["params"], self._max_norm, torch.tensor(norm))
            self._adam.step()
            self._round()
        for name, parameter in self._parameters.items():
            parameter.grad = self.masters[name].grad = None
        return norm

    def save(self, folder: Path, world: ParallelDims) -> None:
        checkpoint.save(self._state(), folder, world)

    def load(self, folder: Path) -> None:
        checkpoint.load(state := self._state(), folder)
        for master in self.masters.values():
            self._adam.state[master]["step"].fill_(float(state["updates"]))
        self._round()

    @torch.no_grad()
    def _round(self) -> None:
        if self.masters is not self._parameters:
            for name, master in self.masters.items():
                self._parameters[name].to_local().copy_(master.to_local().bfloat16())

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, master in self.masters.items():
            adam = self._adam.state[master]
            state |= {f"{name}:{key}": adam.get(key, master).detach() for key in ("master", "exp_avg", "exp_avg_sq")}
        return state | {"updates": adam["step"].cpu().clone()[None]}
