"""Targets: one for each token that is trained. They are never merged, though the nodes that predict them may be."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from longrein.types.inputs import ModelInput
from longrein.types.media import MediaSpan
from longrein.types.turns import Ids, RoutedExperts

_UNUSED = torch.empty(0)


@dataclass(frozen=True)
class LossInputs:
    """All that a loss knows of its targets, which are the tokens that are trained.

    Each field is a [targets] tensor with no gradient. A field that the recipe does not compute is empty, as
    `references` is without a KL penalty. A loss gets the slice for one micro-batch. `Loss.survey` gets a whole update,
    and a `Correction` a whole step. Only in those two are episodes sure to be whole, and their targets together.
    """

    tokens: Tensor
    """The id of each sampled token."""
    temperatures: Tensor
    """The temperature at which each was sampled. Every logprob is taken at that temperature."""
    episodes: Tensor
    """The index of each target's episode in the step."""
    weights: Tensor = _UNUSED
    """The weight that the reduction gives each. The trainer applies it, so a loss must not."""
    logprobs: Tensor = _UNUSED
    """The logprobs that the engine recorded while sampling (`rollout_log_probs` in verl and slime)."""
    anchors: Tensor = _UNUSED
    """The old policy's logprobs (`old_log_probs`): the engine's, or with anchor = "trainer" the trainer's."""
    advantages: Tensor = _UNUSED
    """The advantage of each, with any teacher's term added."""
    marks: Tensor = _UNUSED
    """What the loss's `survey` precomputed from the whole update."""
    corrections: Tensor = _UNUSED
    """The product of the corrections' multipliers. The trainer applies it, so a loss must not."""
    references: Tensor = _UNUSED
    """The reference model's logprobs (`ref_log_probs`), if there is a KL penalty."""
    values: Tensor = _UNUSED
    """The critic's estimates from before the step, if there is a critic."""
    returns: Tensor = _UNUSED
    """The values that the critic is trained toward, if there is one."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, which: Tensor) -> "LossInputs":
        return LossInputs(**{name: values[which] if len(values) else values for name, values in vars(self).items()})

    def to(self, device: torch.device) -> "LossInputs":
        return LossInputs(**{name: values.to(device) for name, values in vars(self).items()})

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each target, the sum of [targets] values over its episode, whatever branches that has."""
        return sums_by(self.episodes, values)[self.episodes]

    def episode_mean(self, values: Tensor) -> Tensor:
        return self.episode_sum(values) / self.episodes.bincount()[self.episodes]


@dataclass(frozen=True)
class Sample:
    """One branch of an episode, up to the token that predicts its last target."""

    ids: Ids
    positions: Tensor
    """In `ids`, the token that predicts each of its targets."""
    places: Tensor
    """Where each of them is in the batch's targets."""
    routes: RoutedExperts | None = None
    """For each of `ids`, the experts to replay."""
    media: tuple[MediaSpan, ...] = ()

    @property
    def model_input(self) -> ModelInput:
        """The ids with the media that their placeholders stand for."""
        return ModelInput(self.ids, self.media)


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    targets: LossInputs
    prices: Tensor | None = None
    """[layers, experts]: what the loss charges for a router's probability of each, times a target's weight."""

    def unrouted(self) -> "Batch":
        """For a model that is not the one that sampled it."""
        return Batch([replace(sample, routes=None) for sample in self.samples], self.targets)

    def select(self, keep: Tensor) -> "Batch":
        """With the targets for which `keep` is true, and only the tokens that lead to those."""
        places, samples = keep.cumsum(0) - 1, []
        for sample in self.samples:
            if (kept := keep[sample.places]).any():
                positions = sample.positions[kept]
                cut = sample.model_input.between(0, int(positions.max()) + 1)
                samples.append(Sample(cut.ids, positions, places[sample.places[kept]], sample.routes, cut.media))
        return Batch(samples, self.targets[keep])


def sums_by(labels: Tensor, values: Tensor, count: int = 0) -> Tensor:
    """[labels]: the sum of the values that have each label."""
    return labels.bincount(values.double(), count).to(values.dtype)
