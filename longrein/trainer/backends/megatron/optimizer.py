"""Megatron's distributed optimizer, in which each rank keeps the fp32 state of one range of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from longrein.trainer.backends.collectives import TorchCollectives
from longrein.trainer.backends.megatron.slots import Slot
from longrein.trainer.config import BackendConfig


@dataclass(frozen=True)
class Range:
    """Some of a slot's elements, in order from `start`."""

    slot: Slot
    start: int
    state: dict[str, Tensor]
    """Their master weights and Adam's two moments."""

    @property
    def end(self) -> int:
        return self.start + len(self.state["master"])


def _gather_group_keys(everyone: list[Any], keys: list[Any], group: Any = None) -> None:
    """Megatron would send the keys of its parameter groups as pickles. As a dict's keys they come back as tuples."""
    everyone[:] = map(list, TorchCollectives(group).gather_everywhere(dict.fromkeys(keys), dict[Any, None]))


class Optimizer:
    def __init__(self, model: Any, slots: list[Slot], config: BackendConfig) -> None:
        """`model` is wrapped in Megatron's DDP."""
        self._model, self._slots, self._config = model, slots, config
        settings = {"bf16": model.config.bf16, "params_dtype": model.config.params_dtype, "lr": 0.0}
        distributed = OptimizerConfig(use_distributed_optimizer=True, **settings)
        with patch.object(dist, "all_gather_object", _gather_group_keys):
            self._megatron = get_megatron_optimizer(distributed, [model])
        self._adams: list[torch.optim.AdamW] = []
        self.ranges: list[Range] = []
        for each in self._megatron.chained_optimizers:
            if not each.is_stub_optimizer:
                self._take_over(each)
        self.assign(0, lambda own, kind: self._first(own) if kind == "master" else torch.zeros(()))

    def step(self, learning_rate: float) -> float:
        finalize_model_grads([self._model])
        self._megatron.prepare_grads()
        counted = [own.state["master"].grad for own in self.ranges if not own.slot.copy]
        dist.all_reduce(squares := torch.nn.utils.get_total_norm(counted).cpu().double().square())  # type: ignore[arg-type]
        if math.isfinite(norm := float(squares.sqrt())):
            for group in (adam.param_groups[0] for adam in self._adams):
                group["lr"] = learning_rate
                if norm > self._config.max_grad_norm:
                    torch.nn.utils.clip_grads_with_norm_(
                        group["params"], self._config.max_grad_norm, torch.tensor(norm)
                    )
            self._megatron.step_with_ready_grads()
            self.updates += 1
            self._round()
        self._model.zero_grad_buffer()
        self._megatron.zero_grad()
        return norm

    @torch.no_grad()
    def assign(self, updates: int, values: Callable[[Range, str], Tensor]) -> None:
        self.updates = updates
        for own in self.ranges:
            for kind, tensor in own.state.items():
                tensor.copy_(values(own, kind))
        for state in (state for adam in self._adams for state in adam.state.values()):
            state["step"].fill_(updates)
        for each in self._megatron.chained_optimizers:
            each._copy_main_params_to_model_params()
        self._model.start_param_sync(force_sync=True)
        self._round()

    def _take_over(self, megatron: Any) -> None:
        """Its Adam is whichever library's is installed, and spares some tensors the decay. Ours is as with FSDP."""
        # In fp32 it would update the model's own weights, which must stay as bf16 rounds them.
        megatron.shard_fp32_groups = [[each.detach().clone() for each in group] for group in megatron.shard_fp32_groups]
        parameters = chain(*megatron.model_fp32_groups, *megatron.model_float16_groups)
        masters = list(chain(*megatron.shard_fp32_groups, *megatron.shard_fp32_from_float16_groups))
        slots, config = {slot.tensor: slot for slot in self._slots}, self._config
        adam = torch.optim.AdamW(
            [{"params": masters}], betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        for parameter, master in zip(parameters, masters, strict=True):
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            adam.state[master] = {"step": master.new_zeros(()), **moments}
            start = megatron._get_model_param_range_map(parameter)["param"].start
            self.ranges.append(Range(slots[parameter], start, {"master": master, **moments}))
        megatron.optimizer = adam
        self._adams.append(adam)

    @staticmethod
    def _first(own: Range) -> Tensor:
        return own.slot.own(own.slot.first_values()).ravel()[own.start : own.end]

    def _round(self) -> None:
        for slot in self._slots if not self._model.config.bf16 else ():
            slot.tensor.data.copy_(slot.tensor.data.bfloat16())
