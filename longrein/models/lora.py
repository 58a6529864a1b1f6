"""Many LoRA adapters on one model, as the built-in engine and the trainer's shared base both hold them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longrein.types.errors import LongreinError


@dataclass(frozen=True)
class LoRAWeights:
    """What one adapter adds to one linear layer."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float

    def lowered(self, inputs: Tensor) -> Tensor:
        return self.scale * (inputs.to(self.down.dtype) @ self.down.T)


class MultiLoRA:
    """An adapter is plain tensors that stay outside the model, so taking one on or off costs nothing."""

    def __init__(self, model: Any) -> None:
        self.layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
        self._active: Mapping[str, LoRAWeights] = {}
        for name, layer in self.layers.items():
            layer.register_forward_hook(partial(self._add, name))

    def shapes(self, layer: str, rank: int) -> dict[str, tuple[int, int]]:
        """Of a layer's two factors, by their names in peft's files."""
        name, sizes = f"base_model.model.{layer}", self.layers[layer]
        return {f"{name}.lora_A.weight": (rank, sizes.in_features), f"{name}.lora_B.weight": (sizes.out_features, rank)}

    def adapter_of(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, LoRAWeights]:
        """By layer, from peft's config and tensors."""
        adapter, left, rank = {}, dict(tensors), config["r"]
        for layer in self.layers:
            shapes = self.shapes(layer, rank)
            if all(name in left and left[name].shape == shape for name, shape in shapes.items()):
                down, up = map(left.pop, shapes)
                adapter[layer] = LoRAWeights(down, up, config["lora_alpha"] / rank)
        if left:
            raise LongreinError(f"The adapter's {min(left)} fits no linear layer of this model.")
        return adapter

    @contextmanager
    def wearing(self, adapter: Mapping[str, LoRAWeights]) -> Iterator[None]:
        self._active = adapter
        try:
            yield
        finally:
            self._active = {}

    def _add(self, layer: str, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if (added := self._active.get(layer)) is None:
            return output
        return output + (added.lowered(inputs[0]) @ added.up.T).to(output.dtype)
