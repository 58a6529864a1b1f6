"""Whether stored logprobs fit the weight version that they are recorded under better than they fit another.

A few steps move logprobs by less than a 16-bit engine's rounding does, so no fixed tolerance can show that such an
engine held the wrong version. But its rounding favors neither of two versions, so over many tokens the one that it
held is the closer. This is a paired test on the absolute errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Logprobs = NDArray[np.float64]
BetterFit = Literal["recorded", "other", "unclear"]
_STANDARD_ERRORS = 4
_MIN_TOKENS = 20
"""The fewest tokens whose spread says enough of the noise."""
_MIN_GAIN = 0.1
"""The share of the error that the other version must explain. Rounding is alike in contexts that are alike, so a
smaller gain can be chance however many tokens show it."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How far some tokens' stored logprobs are from those of the recorded version, and from those of another."""

    recorded_errors: Logprobs
    other_errors: Logprobs

    @classmethod
    def of(cls, stored: Logprobs, recorded: Logprobs, other: Logprobs) -> Self:
        """Compare stored logprobs with the same tokens' logprobs under each of the two versions."""
        # The episodes of a group often open with the same tokens. Those have the same noise, and so count once.
        _, distinct = np.unique(stored, return_index=True)
        return cls(recorded_errors=np.abs(stored - recorded)[distinct], other_errors=np.abs(stored - other)[distinct])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Pool the tokens of several comparisons."""
        return cls(
            recorded_errors=np.concatenate([part.recorded_errors for part in parts]),
            other_errors=np.concatenate([part.other_errors for part in parts]),
        )

    @property
    def tolerance(self) -> float:
        """How far noise alone could set the two mean errors apart, as measured on these tokens."""
        gains = self.recorded_errors - self.other_errors
        if len(gains) < _MIN_TOKENS:
            return math.inf
        return _STANDARD_ERRORS * float(gains.std(ddof=1)) / math.sqrt(len(gains))

    @property
    def verdict(self) -> BetterFit:
        """Which of the two versions the engine held, as far as these tokens can tell."""
        recorded_error = self.recorded_errors.mean()
        other_error = self.other_errors.mean()
        if recorded_error - other_error > max(self.tolerance, _MIN_GAIN * recorded_error):
            return "other"
        if other_error - recorded_error > self.tolerance:
            return "recorded"
        return "unclear"

    def describe(self) -> str:
        """Give the figures behind the verdict, as a clause."""
        return (
            f"over {len(self.recorded_errors):,} tokens the mean difference is {self.other_errors.mean():.2g} against "
            f"{self.recorded_errors.mean():.2g}, and noise explains a gap of {self.tolerance:.2g}"
        )
