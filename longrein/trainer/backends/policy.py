"""The five verbs of a training backend. Every rank makes each call, with the same arguments."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from longrein.trainer.packing import PackedTree
from longrein.trainer.targets import Targets
from longrein.weights.replica import NamedTensor

LossFunction = Callable[[Tensor, Targets], Tensor]
"""[targets] logprobs to a scalar. The step's loss is the plain sum of these over its trees."""


class Policy(Protocol):
    """A handle on one model in a backend, which decides what runs on which rank."""

    def forward(self, trees: Sequence[PackedTree]) -> list[Tensor]:
        """The logprobs of each tree's targets."""

    def forward_backward(self, trees: Sequence[PackedTree], loss: LossFunction) -> list[Tensor]:
        """The same, and adds the loss's gradient to what has been accumulated."""

    def optim_step(self) -> float:
        """Applies the gradient and returns its norm. If that is not finite, nothing changes."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def export_weights(self) -> Iterator[NamedTensor]:
        """What the policy computes with, under its Hugging Face names. Every rank must exhaust it."""
