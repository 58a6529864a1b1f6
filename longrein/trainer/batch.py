"""What goes to a training backend and what comes back. It is all NumPy, so that any framework can take it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from longrein.types.inputs import ModelInput
from longrein.types.media import MediaSpan
from longrein.types.turns import Ids, RoutedExperts

Float32s = NDArray[np.float32]
Int64s = NDArray[np.int64]

ROUTER_BALANCE = "router_balance"
"""The key of the load-balancing loss in `BatchOutput.aux_losses`."""
DRAFT_LOSS = "draft"
"""The key of a draft head's loss there."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One token sequence, such as a branch of an episode, up to the token that predicts its last target."""

    ids: Ids
    """The token ids that the model reads."""
    positions: Int64s
    """For each of the sample's targets, the position in `ids` that predicts it."""
    target_index: Int64s
    """For each of the sample's targets, its index in the batch's arrays."""
    routed_experts: RoutedExperts | None = None
    """The experts that the engine chose for each of `ids`, if the trainer is to use the same."""
    media: tuple[MediaSpan, ...] = ()
    """The media that placeholders in `ids` stand for."""

    @property
    def model_input(self) -> ModelInput:
        """The ids with the media that their placeholders stand for."""
        return ModelInput(self.ids, self.media)


@dataclass(frozen=True, kw_only=True)
class RouterBalance:
    """The load-balancing loss of a mixture of experts (arXiv:2101.03961), which a backend adds to the main loss.

    It is the sum, over targets, layers and experts, of the target's weight, times the router's softmax probability
    of the expert at the position that predicts the target, times the expert's coefficient.
    """

    target_weights: Float32s
    """The weight of each target, with the shape [targets]."""
    coefficients: Float32s
    """The coefficient of each expert, with the shape [layers, experts]."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The sequences to run, and the targets to score in them.

    A target is one token to be scored, and belongs to exactly one sample. Samples often share a prefix. A backend may
    compute that once, but it never merges targets: two rollouts may open alike and have opposite advantages.
    """

    samples: list[Sample]
    """The sequences, in no particular order."""
    tokens: Int64s
    """The token id of each target, with the shape [targets]."""
    temperatures: Float32s
    """What the logits of each target are divided by, with the shape [targets]."""
    router_balance: RouterBalance | None = None
    """An auxiliary loss on the routers of a mixture of experts, if one is wanted."""
    is_divided: bool = False
    """Whether `samples` has only this process's share, and the others of `BackendRuntime.data_parallel` have the rest.
    The arrays are those of the whole batch either way. It is false unless the backend has asked for shares."""


@dataclass(frozen=True, kw_only=True)
class Cotangents:
    """The derivatives of a loss by the scores and entropies of some targets. The backward pass starts from them."""

    scores: Float32s
    """The derivative by each score."""
    entropies: Float32s | None = None
    """The derivative by each entropy, or None if the loss does not use entropies."""


LossGradient = Callable[[Int64s, Float32s, Float32s], Cotangents]
"""A loss, as a backend sees it. It takes some targets' indices in the batch, their scores and their entropies.

A backend calls it once for each micro-batch that has targets. The loss is a sum over targets, so any cut will do.
"""


@dataclass(frozen=True, kw_only=True)
class BatchOutput:
    """What a model made of a batch. Every rank returns the same."""

    scores: Float32s
    """The logprob of each target, or the value of a scalar head, with the shape [targets]."""
    entropies: Float32s
    """The entropy of the distribution that each target is drawn from. A scalar head gives zeros."""
    computed_tokens: int
    """How many tokens went through the model."""
    tree_tokens: int
    """How many it would have taken if each rank computed every prefix that its samples share only once."""
    expert_loads: Float32s = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """Each expert's share of its layer's work for the targets, as [layers, experts]. A dense layer's row is zero."""
    rerouted_share: float = 0.0
    """The share of that work which replay gave to another expert than the router's own choice."""
    aux_losses: dict[str, float] = field(default_factory=dict)
    """The value of each loss that the backend added to the main one, by its name."""
    draft_agreement: float | None = None
    """If a draft head was trained in the pass: the mean chance that the model samples the head's likeliest token."""
