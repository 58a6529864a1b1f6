"""Off-policy corrections: weights for the mismatch between the engine that sampled and the trainer.

In the formulas, w is a token's probability under the trainer's weights from before the step, divided by the
probability that the engine recorded.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from longrein.config.plugins import Plugin

if TYPE_CHECKING:
    from torch import Tensor

    from longrein.trainer.targets import LossInputs


class Correction(Plugin):
    """A multiplier for each token's policy loss, such as an importance weight or a mask.

    It is called once in a step, on all the targets and before advantages are known, so it may use sums over
    episodes. It has no gradient. The multipliers of several corrections are multiplied together.
    """

    entry_points: ClassVar[str] = "longrein.corrections"
    default_kind: ClassVar[str] = "token"

    @abstractmethod
    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return [targets] multipliers. `gaps` is [targets] log w: the trainer's logprobs less the engine's."""


class TokenWeights(Correction):
    """Truncated importance sampling, or TIS (Yao et al., 2025)."""

    high: PositiveFloat = 2.0
    """The largest weight."""

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return min(w, high)."""
        return gaps.exp().clamp(max=self.high)


class SequenceWeights(Correction):
    """Truncated importance sampling with one weight for a whole episode (Liu et al., 2025)."""

    high: PositiveFloat = 5.0
    """The largest weight."""

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return min(the product of the episode's w, high)."""
        return targets.episode_sum(gaps).exp().clamp(max=self.high)


class _RangeCorrection(Correction):
    """A correction that drops whatever has a ratio outside a range."""

    low: NonNegativeFloat = 0.5
    """The lowest ratio that is kept."""
    high: PositiveFloat = 2.0
    """The highest ratio that is kept."""

    @model_validator(mode="after")
    def _check_range_holds_one(self) -> Self:
        if not self.low < 1 < self.high:
            raise ValueError("low must be below 1 and high above it, or even an exact sampler's tokens are dropped")
        return self

    def _in_range(self, log_ratios: "Tensor") -> "Tensor":
        ratios = log_ratios.exp()
        return (self.low <= ratios) & (ratios <= self.high)


class SequenceMask(_RangeCorrection):
    """Masked importance sampling, which drops whole episodes (Liu et al., 2025)."""

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return 1 where the product of the episode's w is in range, and 0 elsewhere."""
        return self._in_range(targets.episode_sum(gaps))


class GeometricMask(_RangeCorrection):
    """A mask on whole episodes that, unlike a product of ratios, does not drift with their length."""

    low: NonNegativeFloat = 0.99
    """The lowest geometric mean that is kept."""
    high: PositiveFloat = 1.01
    """The highest geometric mean that is kept."""

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return 1 where the geometric mean of the episode's w is in range, and 0 elsewhere."""
        return self._in_range(targets.episode_mean(gaps))


class IcePop(_RangeCorrection):
    """Importance sampling that drops a token whose ratio is out of range (Zhou et al., 2025)."""

    high: PositiveFloat = 5.0
    """The highest ratio that is kept."""

    def __call__(self, gaps: "Tensor", targets: "LossInputs") -> "Tensor":
        """Return w where it is in range, and 0 elsewhere."""
        return gaps.exp().where(self._in_range(gaps), 0)
