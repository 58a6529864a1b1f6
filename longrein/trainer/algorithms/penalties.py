"""What a recipe charges for: drifting from the reference, and running long."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import Config

if TYPE_CHECKING:
    from torch import Tensor


class KL(Config):
    """To the weights that the run started from."""

    coefficient: NonNegativeFloat = 1e-3
    """0 turns it off."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    place: Literal["loss", "reward"] = "loss"
    target: PositiveFloat | None = None
    """For an episode's KL. With one, the coefficient adapts (arXiv:1909.08593)."""
    horizon: PositiveInt = 10_000
    """Episodes over which it does."""

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.estimator == "k1" and self.place == "loss":
            raise ValueError('as a loss, k1 has no gradient on average. Set place = "reward", or use k2 or k3')
        if self.target is None and self.horizon != KL.model_fields["horizon"].default:
            raise ValueError("horizon has no effect without a target")
        return self

    def __call__(self, logprobs: "Tensor", references: "Tensor") -> "Tensor":
        """[targets] estimates, from tokens that the policy drew (Schulman, "Approximating KL divergence")."""
        gaps = logprobs - references
        if self.estimator == "k3":
            bounded = gaps.clamp(-20, 20)
            return ((-bounded).expm1() + bounded).clamp(max=10)
        return gaps if self.estimator == "k1" else gaps.square() / 2

    def adapted(self, coefficient: float, measured: float, episodes: int) -> float:
        if self.target is None:
            return coefficient
        error = min(max(measured / self.target - 1, -0.2), 0.2)
        return coefficient * (1 + error * min(episodes / self.horizon, 1))


class Overlong(Config):
    """DAPO's shaping (arXiv:2503.14476)."""

    buffer: NonNegativeInt = 0
    """The last tokens before `max_length`, over which the penalty grows. 0 turns it off."""
    penalty: PositiveFloat = 1.0
    drop_truncated: bool = False
    """Whether an episode with a reply that was cut short is left out of the loss. It still counts in its group."""

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.penalty != 1 and not self.buffer:
            raise ValueError("penalty has no effect without a buffer")
        return self

    def __call__(self, lengths: "Tensor", max_length: int) -> "Tensor":
        """[episodes] sampled tokens to what is taken from each reward."""
        return self.penalty * ((lengths.double() - (max_length - self.buffer)) / self.buffer).clamp(0, 1)
