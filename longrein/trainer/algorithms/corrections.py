"""Off-policy corrections: multipliers for the gap between the sampler and the trainer before its step."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from longrein.config.plugins import Plugin

if TYPE_CHECKING:
    from torch import Tensor

    from longrein.trainer.targets import LossInputs


class Correction(Plugin):
    entry_points: ClassVar[str] = "longrein.corrections"
    default_kind: ClassVar[str] = "token"

    @abstractmethod
    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """The whole step's [targets] logprobs of the trainer less the sampler's, to [targets] multipliers."""


class TokenWeights(Correction):
    """Truncated importance sampling (Yao et al., 2025)."""

    high: PositiveFloat = 2.0

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        return gaps.exp().clamp(max=self.high)


class SequenceWeights(Correction):
    high: PositiveFloat = 5.0

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        return targets.episode_sum(gaps).exp().clamp(max=self.high)


class _Range(Correction):
    low: NonNegativeFloat = 0.5
    high: PositiveFloat = 2.0

    @model_validator(mode="after")
    def _holds_one(self) -> Self:
        if not self.low < 1 < self.high:
            raise ValueError("low must be below 1 and high above it, or even an exact sampler's tokens are dropped")
        return self

    def _inside(self, gaps: "Tensor") -> "Tensor":
        return (self.low <= gaps.exp()) & (gaps.exp() <= self.high)


class SequenceMask(_Range):
    """Drops an episode by the product of its tokens' ratios (Liu et al., 2025)."""

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        return self._inside(targets.episode_sum(gaps))


class GeometricMask(_Range):
    """By their geometric mean, which does not drift with length."""

    low: NonNegativeFloat = 0.99
    high: PositiveFloat = 1.01

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        return self._inside(targets.episode_mean(gaps))


class IcePop(_Range):
    """A token's ratio where that is in range, and else nothing (Zhou et al., 2025)."""

    high: PositiveFloat = 5.0

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        return gaps.exp().where(self._inside(gaps), 0)
