"""LoRA on Megatron's fused and split layers, with the same tensors that peft has."""

import functools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor

from longrein.trainer.backends.megatron.parameters import LocalParameter, hf_names, initialize_parameter


class MegatronLoRA:
    """One new adapter on this rank's stage."""

    def __init__(
        self, model: Any, base_parameters: list[LocalParameter], bridge: Any, hf_model: Any, config: dict[str, Any]
    ) -> None:
        """Adapt the layers that peft's `config` chooses. `hf_model` is the same model in transformers."""
        self.parameters: list[LocalParameter] = []
        self._enabled = True
        in_layers = {id(base.tensor): base for base in base_parameters if base.spec.name.startswith("decoder.layers.")}
        for module in list(model.modules()):
            base = in_layers.get(id(getattr(module, "weight", None)))
            if base is None:
                continue
            names = hf_names(bridge, base.spec.name)
            adapted = [name for name in names if name.split(".")[-2] in config["target_modules"]]
            if not adapted:
                continue
            row_counts = {name: len(hf_model.get_parameter(name)) for name in names}
            module.adapter = _FusedFactors(base, bridge, row_counts, adapted, config)
            module.register_forward_hook(self._add)
            self.parameters += module.adapter.local_parameters

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Let the model compute without the adapter in the block."""
        self._enabled = False
        try:
            yield
        finally:
            self._enabled = True

    def _add(self, module: Any, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self._enabled:
            return outputs
        hidden, bias = outputs
        return hidden + module.adapter(inputs[0]), bias


class _FusedFactors(torch.nn.Module):
    """The factors of one of Megatron's linear layers, which may be several of the model's.

    Each rank holds them whole, and uses its own slice.
    """

    def __init__(
        self, base: LocalParameter, bridge: Any, row_counts: dict[str, int], adapted: list[str], config: dict[str, Any]
    ) -> None:
        """`row_counts` has the rows of each Hugging Face weight that is fused in `base`, and `adapted` names some."""
        super().__init__()
        self._base = base
        rank = config["r"]
        self._scale: float = config["lora_alpha"] / rank
        self.local_parameters: list[LocalParameter] = []
        self.lora_A = torch.nn.ParameterList()
        self.lora_B = torch.nn.ParameterList()
        for name in adapted:
            seed = zlib.crc32(name.encode(), torch.initial_seed() % 2**32)  # By name, so no layout changes it.
            initial_values = {
                "lora_A": functools.partial(_random_down_factor, seed, rank, base.spec.shape[1]),
                "lora_B": functools.partial(torch.zeros, row_counts[name], rank),
            }
            for kind, values in initial_values.items():
                factor = torch.nn.Parameter(values().to(base.tensor))
                getattr(self, kind).append(factor)
                factor_name = name.replace(".weight", f".{kind}.weight")
                self.local_parameters.append(initialize_parameter(factor_name, factor, values))
        self._up_rows = _up_rows(base, bridge, row_counts, adapted)

    def forward(self, inputs: Tensor) -> Tensor:
        base = self._base
        down = torch.cat([*self.lora_A])
        if base.spec.split_dim == 1:
            lowered = reduce_scatter_to_sequence_parallel_region(inputs @ down.chunk(base.parts, 1)[base.part].T)
        elif base.spec.split_dim == 0:
            lowered = gather_from_sequence_parallel_region(inputs @ down.T)
        else:
            lowered = inputs @ down.T
        up = torch.nn.functional.pad(torch.block_diag(*self.lora_B), (0, 0, 1, 0))  # Row 0 is zeros.
        added: Tensor = (self._scale * lowered) @ up[self._up_rows].T
        return added


def _up_rows(base: LocalParameter, bridge: Any, row_counts: dict[str, int], adapted: list[str]) -> Tensor:
    """For each of this rank's outputs, find its row in the stacked up factors, from 1, or 0 if it is not adapted.

    The bridge shuffles rows as it fuses weights, so it is given weights that hold their rows' numbers.
    """
    numbered_weights = []
    next_row = 1
    for name, count in row_counts.items():
        numbers = torch.zeros(count, dtype=torch.int32)
        if name in adapted:
            numbers = torch.arange(next_row, next_row + count, dtype=torch.int32)
            next_row += count
        numbered_weights.append(numbers[:, None].repeat(1, base.spec.shape[1]))
    fused = bridge._weight_to_mcore_format(base.spec.name, numbered_weights)
    return base.local_part(fused)[:, 0].to(base.tensor.device, torch.long)


def _random_down_factor(seed: int, rank: int, width: int) -> Tensor:
    bound = width**-0.5  # As in peft.
    return torch.empty(rank, width).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
