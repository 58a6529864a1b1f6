"""Penalties for drifting from the reference model, and for running long."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import Config

if TYPE_CHECKING:
    from torch import Tensor


class KL(Config):
    """A penalty on the KL divergence from the reference, which is the model that the run started from.

    The divergence is estimated from the sampled tokens alone (Schulman, "Approximating KL divergence"). With
    d = logprob - reference logprob, the estimators are k1 = d, k2 = d^2 / 2 and k3 = exp(-d) - 1 + d.
    """

    coefficient: NonNegativeFloat = 1e-3
    """The penalty's weight. 0 turns it off."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of the divergence. k1 can go only in the reward."""
    place: Literal["loss", "reward"] = "loss"
    """Whether the penalty is added to each token's loss, or subtracted from its reward."""
    target: PositiveFloat | None = None
    """The KL of a whole episode to aim for. If it is set, the coefficient adapts (arXiv:1909.08593)."""
    horizon: PositiveInt = 10_000
    """The number of episodes over which an adaptive coefficient changes by up to a fifth."""

    @model_validator(mode="after")
    def _check_settings_have_effect(self) -> Self:
        if self.estimator == "k1" and self.place == "loss":
            raise ValueError('as a loss, k1 has no gradient on average. Set place = "reward", or use k2 or k3')
        if self.target is None and self.horizon != KL.model_fields["horizon"].default:
            raise ValueError("horizon has no effect without a target")
        return self

    def __call__(self, logprobs: "Tensor", references: "Tensor") -> "Tensor":
        """Return [targets] estimates of the divergence, from the policy's and the reference's [targets] logprobs."""
        log_ratios = logprobs - references
        if self.estimator == "k1":
            return log_ratios
        if self.estimator == "k2":
            return log_ratios.square() / 2
        bounded = log_ratios.clamp(-20, 20)
        return ((-bounded).expm1() + bounded).clamp(max=10)

    def adapted(self, coefficient: float, measured: float, episodes: int) -> float:
        """Return the next coefficient, after a step of so many episodes whose mean KL was `measured`."""
        if self.target is None:
            return coefficient
        error = min(max(measured / self.target - 1, -0.2), 0.2)
        return coefficient * (1 + error * min(episodes / self.horizon, 1))


class Overlong(Config):
    """DAPO's handling of long episodes (arXiv:2503.14476).

    An episode's reward is lowered as its sampled tokens near `max_length`, and truncated episodes can be left out.
    """

    buffer: NonNegativeInt = 0
    """The number of tokens before `max_length` over which the penalty grows. 0 turns it off."""
    penalty: PositiveFloat = 1.0
    """What is subtracted from the reward of an episode that reaches `max_length`."""
    drop_truncated: bool = False
    """Whether an episode with a reply that was cut short is left out of the loss. It still counts in its group."""

    @model_validator(mode="after")
    def _check_settings_have_effect(self) -> Self:
        if self.penalty != 1 and not self.buffer:
            raise ValueError("penalty has no effect without a buffer")
        return self

    def __call__(self, lengths: "Tensor", max_length: int) -> "Tensor":
        """Return the [episodes] amounts to subtract from rewards, given the [episodes] numbers of sampled tokens."""
        tokens_into_buffer = lengths.double() - (max_length - self.buffer)
        return self.penalty * (tokens_into_buffer / self.buffer).clamp(0, 1)
