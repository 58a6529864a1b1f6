"""Megatron's distributed optimizer, in which each rank keeps the fp32 state of one range of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from longrein.trainer.backends import compat
from longrein.trainer.backends.megatron.parameters import LocalParameter
from longrein.trainer.backends.megatron.stored_model import StoredModel
from longrein.trainer.backends.torch_common.quantization import QuantizedParameters
from longrein.trainer.config import BackendConfig


@dataclass(frozen=True, kw_only=True)
class OptimizerRange:
    """The elements of a parameter, in order from `start`, whose state this rank keeps."""

    parameter: LocalParameter
    start: int
    state: dict[str, Tensor]
    """Their `master` weights, and AdamW's `exp_avg` and `exp_avg_sq`."""

    @property
    def end(self) -> int:
        """The index after the range's last element."""
        return self.start + len(self.state["master"])


class MegatronOptimizer:
    """AdamW as FSDP has it, on the ranges that Megatron gives this rank."""

    def __init__(
        self,
        model: Any,
        parameters: list[LocalParameter],
        config: BackendConfig,
        stored: StoredModel,
        quantized: QuantizedParameters | None,
    ) -> None:
        """Make the optimizer of a `model` that is wrapped in Megatron's DDP. Its masters start as `stored` has them."""
        self._model = model
        self._parameters = parameters
        self._config = config
        self._quantized = quantized
        settings = OptimizerConfig(
            use_distributed_optimizer=True, bf16=model.config.bf16, params_dtype=model.config.params_dtype, lr=0.0
        )
        with compat.optimizer_setup_without_pickle():
            self._megatron = get_megatron_optimizer(settings, [model])
        self._adams: list[torch.optim.AdamW] = []
        self.ranges: list[OptimizerRange] = []
        for optimizer in self._megatron.chained_optimizers:
            if not optimizer.is_stub_optimizer:
                self._replace_adam(optimizer)

        def initial_state(held: OptimizerRange, kind: str) -> Tensor:
            if kind != "master":
                return torch.zeros(())
            values = torch.empty(held.parameter.tensor.shape)
            stored.read_initial_values(held.parameter, values)
            if quantized is not None:
                quantized.start_masters(held.parameter.spec.name, values)
            return values.ravel()[held.start : held.end]

        self.assign(0, initial_state)

    def step(self, learning_rate: float) -> float:
        """Clip, apply and clear the gradient, and return its norm. One that is not finite is only cleared."""
        finalize_model_grads([self._model])
        self._megatron.prepare_grads()
        norm = self._gradient_norm()
        if math.isfinite(norm):
            max_norm = self._config.max_grad_norm
            for adam in self._adams:
                [group] = adam.param_groups
                group["lr"] = learning_rate
                if norm > max_norm:
                    torch.nn.utils.clip_grads_with_norm_(group["params"], max_norm, torch.tensor(norm))
            self._megatron.step_with_ready_grads()
            self.updates += 1
            self._round_parameters()
        self._model.zero_grad_buffer()
        self._megatron.zero_grad()
        return norm

    @torch.no_grad()
    def assign(self, updates: int, values: Callable[[OptimizerRange, str], Tensor]) -> None:
        """Set the count of updates and the whole state. `values` gives one kind of state for one range."""
        self.updates = updates
        for held in self.ranges:
            for kind, tensor in held.state.items():
                tensor.copy_(values(held, kind))
        for adam in self._adams:
            for state in adam.state.values():
                state["step"].fill_(updates)
        for optimizer in self._megatron.chained_optimizers:
            optimizer._copy_main_params_to_model_params()
        self._model.start_param_sync(force_sync=True)
        self._round_parameters()

    def _gradient_norm(self) -> float:
        gradients: Any = [held.state["master"].grad for held in self.ranges if not held.parameter.is_duplicate]
        squares = torch.nn.utils.get_total_norm(gradients).cpu().double().square()
        dist.all_reduce(squares)
        return float(squares.sqrt())

    def _replace_adam(self, megatron: Any) -> None:
        """Give Megatron torch's AdamW. Its own depends on what is installed, and spares some tensors the decay."""
        # In fp32 it would update the model's own weights, which must stay as bf16 rounds them.
        megatron.shard_fp32_groups = [
            [shard.detach().clone() for shard in group] for group in megatron.shard_fp32_groups
        ]
        tensors = chain(*megatron.model_fp32_groups, *megatron.model_float16_groups)
        masters = list(chain(*megatron.shard_fp32_groups, *megatron.shard_fp32_from_float16_groups))
        adam = torch.optim.AdamW(
            [{"params": masters}], betas=self._config.betas, weight_decay=self._config.weight_decay, fused=True
        )
        parameter_of = {parameter.tensor: parameter for parameter in self._parameters}
        for tensor, master in zip(tensors, masters, strict=True):
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            adam.state[master] = {"step": master.new_zeros(()), **moments}
            start = megatron._get_model_param_range_map(tensor)["param"].start
            state = {"master": master, **moments}
            self.ranges.append(OptimizerRange(parameter=parameter_of[tensor], start=start, state=state))
        megatron.optimizer = adam
        self._adams.append(adam)

    def _round_parameters(self) -> None:
        for parameter in self._parameters:
            if not self._model.config.bf16:
                parameter.tensor.data.copy_(parameter.tensor.data.bfloat16())
            if self._quantized is not None:
                self._quantized.round(parameter.spec.name, parameter.tensor.data)
