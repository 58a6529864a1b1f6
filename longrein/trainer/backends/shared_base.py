"""The part of a backend's interface that only the Tinker server needs: many LoRA adapters on one frozen model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longrein.trainer.backends.base import TrainModel
from longrein.trainer.batch import Batch, BatchOutput
from longrein.trainer.config import Lora


@dataclass(frozen=True, kw_only=True)
class LoRATargets:
    """The last names of the linear layers that an adapter may change, by the part of the model that they are in."""

    attention: frozenset[str]
    mlp: frozenset[str]
    head: str


class SharedBaseAdapter(TrainModel):
    """One adapter on a shared base, with its own gradient and optimizer.

    A `forward_backward` that raises adds nothing to the gradient, and leaves the base fit for the other adapters.
    """

    adapter_config: dict[str, Any]

    @property
    @abstractmethod
    def has_gradient(self) -> bool:
        """Whether a backward pass has been made since the last optimizer step."""

    @abstractmethod
    def configure_optimizer(
        self, *, betas: tuple[float, float], eps: float, weight_decay: float, max_grad_norm: float
    ) -> None:
        """Set AdamW's settings for the steps from now on."""

    @abstractmethod
    def reset_optimizer(self) -> None:
        """Keep the weights, and forget the steps that led to them."""


class SharedBase(ABC):
    """A frozen model on which any number of adapters train. It keeps the values of its files, as the engines do."""

    modules: LoRATargets
    """What `Lora.modules` may name for an adapter on this model."""

    @abstractmethod
    def new_adapter(self, lora: Lora, seed: int) -> SharedBaseAdapter:
        """Make an adapter that does not change the model yet."""

    @abstractmethod
    def forward(self, batch: Batch, adapter_folder: Path | None) -> BatchOutput:
        """Score a batch under the peft adapter in a folder, or under the base alone."""
