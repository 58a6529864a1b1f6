"""LoRA on Megatron's fused and split layers, with the same tensors that peft has."""

import functools
import zlib
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor

from longrein.trainer.backends.megatron.slots import Slot, slot_of, source_names


class Adapter(torch.nn.Module):
    """For one linear layer, which may be several of the model's. Each rank holds it whole, and uses its own slice."""

    _disable_adapters = False

    def __init__(self, base: Slot, bridge: Any, sizes: dict[str, int], chosen: list[str], rank: int, scale: float):
        """`sizes` has the rows of each of the model's weights that are fused in `base`."""
        super().__init__()
        self._base, self._scale, self.slots = base, scale, list[Slot]()
        self.lora_A, self.lora_B = torch.nn.ParameterList(), torch.nn.ParameterList()
        width, seed = base.shape.whole[1], torch.initial_seed()
        for name in chosen:
            # Seeded by its name, so that the layout changes nothing.
            down = functools.partial(_drawn, zlib.crc32(name.encode(), seed % 2**32), rank, width)
            up = functools.partial(torch.zeros, sizes[name], rank)
            for kind, first_values in (("lora_A", down), ("lora_B", up)):
                getattr(self, kind).append(parameter := torch.nn.Parameter(first_values().to(base.tensor)))
                self.slots.append(slot_of(name.replace(".weight", f".{kind}.weight"), parameter, first_values))
        # The bridge shuffles the weights' rows as it fuses them. Row 0 stands for a weight that is not adapted.
        numbers, count = [], 1
        for name, size in sizes.items():
            numbers.append(torch.arange(count, count + size, dtype=torch.int32) * (name in chosen))
            count += size * (name in chosen)
        rows = bridge._weight_to_mcore_format(base.shape.name, [each[:, None].repeat(1, width) for each in numbers])
        self._rows = base.own(rows)[:, 0].to(base.tensor.device, torch.long)

    def add(self, _: Any, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if self._disable_adapters:
            return output
        down, up, base = torch.cat([*self.lora_A]), torch.block_diag(*self.lora_B), self._base
        if base.shape.dim == 1:
            low = reduce_scatter_to_sequence_parallel_region(inputs[0] @ down.chunk(base.parts, 1)[base.part].T)
        else:
            low = inputs[0] @ down.T
            low = gather_from_sequence_parallel_region(low) if base.shape.dim == 0 else low
        return output[0] + (self._scale * low) @ torch.nn.functional.pad(up, (0, 0, 1, 0))[self._rows].T, output[1]


def add_adapters(model: Any, slots: list[Slot], bridge: Any, source: Any, settings: dict[str, Any]) -> list[Slot]:
    """`source` is the model in transformers, and `settings` the adapter's config. Gives the new tensors."""
    bases, added = {id(slot.tensor): slot for slot in slots if slot.shape.name.startswith("decoder.layers.")}, []
    for module in list(model.modules()):
        base = bases.get(id(getattr(module, "weight", None)))
        names = source_names(bridge, base.shape.name) if base else []
        if base and (chosen := [name for name in names if name.split(".")[-2] in settings["target_modules"]]):
            sizes = {name: len(source.get_submodule(name.removesuffix(".weight")).weight) for name in names}
            module.adapter = Adapter(base, bridge, sizes, chosen, settings["r"], settings["lora_alpha"] / settings["r"])
            module.register_forward_hook(module.adapter.add)
            added += module.adapter.slots
    return added


def _drawn(seed: int, rank: int, width: int) -> Tensor:
    """From the same distribution as peft's."""
    return torch.empty(rank, width).uniform_(-(width**-0.5), width**-0.5, generator=torch.Generator().manual_seed(seed))
