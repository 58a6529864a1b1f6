"""LoRA on a transformers model, as the trainer, its shared base and the built-in engine all apply it.

An adapter's config and tensors are those of peft's files, so that peft and the engines can load what is trained here.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longrein.types.errors import LongreinError


@dataclass(frozen=True, kw_only=True)
class LoRAWeights:
    """What one adapter adds to one linear layer."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float

    def lowered(self, inputs: Tensor) -> Tensor:
        """Project the layer's inputs down to the adapter's rank, and scale them."""
        return self.scale * (inputs.to(self.down.dtype) @ self.down.T)

    def added_to(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """Return the layer's outputs with the adapter's share."""
        return outputs + (self.lowered(inputs) @ self.up.T).to(outputs.dtype)


def linear_layers(model: Any) -> dict[str, torch.nn.Linear]:
    """Return each of the model's linear layers by its full name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}


def target_layers(model: Any, config: Mapping[str, Any]) -> dict[str, torch.nn.Linear]:
    """Return the linear layers that peft's config chooses, by their full names."""
    excluded = config.get("exclude_modules")
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if name.rpartition(".")[2] in config["target_modules"] and not (excluded and re.fullmatch(excluded, name))
    }


def factor_shapes(name: str, layer: torch.nn.Linear, rank: int) -> dict[str, tuple[int, int]]:
    """Return the shapes of a layer's two factors, by their names in peft's files."""
    return {
        peft_name(f"{name}.lora_A.weight"): (rank, layer.in_features),
        peft_name(f"{name}.lora_B.weight"): (layer.out_features, rank),
    }


def peft_name(parameter_name: str) -> str:
    """Return the name that one of a model's parameters has in peft's files."""
    return f"base_model.model.{parameter_name.replace('.default.', '.')}"


class MultiLoRA:
    """Any number of adapters on one model. Each is plain tensors outside the model, so a switch costs nothing."""

    def __init__(self, model: Any) -> None:
        self.layers = linear_layers(model)
        self._active: Mapping[str, LoRAWeights] = {}
        self._hooked: set[str] = set()
        """The layers that an adapter has adapted. A hook slows a layer down, so the others have none."""

    def adapter_of(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, LoRAWeights]:
        """Turn peft's config and tensors into the weights of each layer that they adapt."""
        rank = config["r"]
        unused = dict(tensors)
        adapter = {}
        for name, layer in self.layers.items():
            shapes = factor_shapes(name, layer, rank)
            if all(factor in unused and unused[factor].shape == shape for factor, shape in shapes.items()):
                down, up = map(unused.pop, shapes)
                adapter[name] = LoRAWeights(down=down, up=up, scale=config["lora_alpha"] / rank)
        if unused:
            raise LongreinError(f"The adapter's {min(unused)} fits no linear layer of this model.")
        return adapter

    @contextmanager
    def activate(self, adapter: Mapping[str, LoRAWeights]) -> Iterator[None]:
        """Apply an adapter to whatever the model computes in the block."""
        for name in adapter.keys() - self._hooked:
            self.layers[name].register_forward_hook(partial(self._add, name))
            self._hooked.add(name)
        self._active = adapter
        try:
            yield
        finally:
            self._active = {}

    def _add(self, name: str, _: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        weights = self._active.get(name)
        return outputs if weights is None else weights.added_to(outputs, inputs[0])


class AttachedLoRA:
    """One new adapter whose factors are parameters of the model, so that they are sharded with their layers.

    The factors have the names that peft gives them in a model, such as `q_proj.lora_A.default.weight`. Checkpoints
    are stored under those. They start on the CPU, wherever the model is, so one seed gives every rank the same values.
    """

    def __init__(self, model: Any, config: Mapping[str, Any]) -> None:
        self._scale: float = config["lora_alpha"] / config["r"]
        self._enabled = True
        for layer in target_layers(model, config).values():
            down = torch.nn.Linear(layer.in_features, config["r"], bias=False, device="cpu")
            up = torch.nn.Linear(config["r"], layer.out_features, bias=False, device="cpu")
            torch.nn.init.zeros_(up.weight)
            layer.lora_A = torch.nn.ModuleDict({"default": down})
            layer.lora_B = torch.nn.ModuleDict({"default": up})
            layer.register_forward_hook(self._add)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Let the model compute without the adapter in the block."""
        self._enabled = False
        try:
            yield
        finally:
            self._enabled = True

    def _add(self, layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        if not self._enabled:
            return outputs
        weights = LoRAWeights(down=layer.lora_A.default.weight, up=layer.lora_B.default.weight, scale=self._scale)
        return weights.added_to(outputs, inputs[0])
