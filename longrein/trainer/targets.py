"""Targets: one for each token that is trained. They are never merged, though the nodes that predict them may be."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from longrein.trainer.batch import Batch, RouterBalance, Sample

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

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each target, return the sum of [targets] values over its episode, whatever branches that has."""
        return sums_by(self.episodes, values)[self.episodes]

    def episode_mean(self, values: Tensor) -> Tensor:
        """For each target, return the mean of [targets] values over its episode."""
        return self.episode_sum(values) / self.episodes.bincount()[self.episodes]


@dataclass(frozen=True)
class LossBatch:
    """A batch as an objective holds it: the samples, and all that its loss needs to know of each target."""

    samples: list[Sample]
    targets: LossInputs
    aux_loss_weights: Tensor | None = None
    """The coefficients of the load-balancing loss, with the shape [layers, experts]. See `RouterBalance`."""
    is_divided: bool = False
    """Whether other ranks hold the rest of the samples. Every rank has all the targets."""

    def for_backend(self) -> Batch:
        """Return the part that a backend needs, as NumPy arrays."""
        balance = None
        if self.aux_loss_weights is not None:
            balance = RouterBalance(
                target_weights=self.targets.weights.float().numpy(), coefficients=self.aux_loss_weights.numpy()
            )
        return Batch(
            samples=self.samples,
            tokens=self.targets.tokens.numpy(),
            temperatures=self.targets.temperatures.numpy(),
            router_balance=balance,
            is_divided=self.is_divided,
        )

    def unrouted(self) -> "LossBatch":
        """Return the batch without the experts to replay, for a model that is not the one that sampled it."""
        return replace(
            self, samples=[replace(sample, routed_experts=None) for sample in self.samples], aux_loss_weights=None
        )

    def select(self, keep: Tensor) -> "LossBatch":
        """Return the targets for which `keep` is true, with only the tokens that lead to those."""
        is_kept = keep.numpy()
        new_index = is_kept.cumsum() - 1
        samples = []
        for sample in self.samples:
            kept = is_kept[sample.target_index]
            if not kept.any():
                continue
            positions = sample.positions[kept]
            context = sample.model_input.between(0, int(positions.max()) + 1)
            target_index = new_index[sample.target_index[kept]]
            samples.append(
                replace(sample, ids=context.ids, media=context.media, positions=positions, target_index=target_index)
            )
        return replace(self, samples=samples, targets=self.targets[keep])


def sums_by(labels: Tensor, values: Tensor, count: int = 0) -> Tensor:
    """Sum the values that have each label, for at least `count` labels."""
    return labels.bincount(values.double(), count).to(values.dtype)
