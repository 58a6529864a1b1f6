"""The five verbs of a training backend. Every rank makes each call, with the same arguments."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor

from longrein.trainer.targets import Batch, LossInputs
from longrein.weights.local_checkpoint import NamedTensor

Head = Literal["tokens", "scalar"]
"""What a model gives for a target: its token's logprob, or one number, as a critic or a reward model does."""

LossFunction = Callable[[Tensor, Tensor, LossInputs], Tensor]
"""The scores and entropies of some targets, to a scalar. The loss is the plain sum of these over micro-batches."""


@dataclass(frozen=True)
class Output:
    scores: Tensor  # [targets]: logprobs, or a scalar head's values
    entropies: Tensor  # [targets]
    computed_tokens: int
    tree_tokens: int
    """What one tree of the whole batch would have taken."""
    loads: Tensor
    """[layers, experts]: each expert's share of its layer's work for the targets. A dense layer's row is zero."""
    rerouted: float
    """The share of that work which replay gave to another expert than the router's own choice."""


class TrainBackend(Protocol):
    """A handle on one model in a backend, which decides how a batch is cut and what runs on which rank."""

    @property
    def obstacle(self) -> str | None:
        """Why the model is run one sequence at a time, if it is."""

    @property
    def adapter(self) -> dict[str, Any] | None:
        """The `adapter_config.json` of what is trained, if that is an adapter."""

    def forward(self, batch: Batch) -> Output: ...

    def forward_base(self, batch: Batch) -> Output:
        """With the adapter off."""

    def forward_backward(self, batch: Batch, loss: LossFunction) -> Output:
        """Adds the loss's gradient to what has been accumulated."""

    def optim_step(self, learning_rate: float) -> float:
        """Applies the gradient and returns its norm. If that is not finite, nothing changes."""

    def save(self, folder: Path) -> Future[None]:
        """Writes in the background. The next `optim_step` waits for it, so no copy of the state is needed."""

    def load(self, folder: Path) -> None:
        """From any layout."""

    def export_weights(self) -> Iterator[NamedTensor]:
        """What is trained, as it is computed with, under its Hugging Face names. Every rank must exhaust it."""
