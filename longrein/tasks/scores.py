"""Checking what a verifier or a harness returned."""

import math
from numbers import Real
from typing import Any

import msgspec

from longrein.tasks.task import Score
from longrein.types.errors import Fault


class NotAScore(Fault):
    """Someone's code returned what cannot be a reward."""


def as_score(result: Any, who: str) -> Score:
    """Turn a number or a `Score` into a `Score` of plain, finite floats. `who` names its giver in an error."""

    def number(value: Any) -> float:
        if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:  # It is a scalar of NumPy's or torch's.
            value = value.item()
        if not isinstance(value, Real) or not math.isfinite(value):
            raise NotAScore(f"{who} returned {value!r:.200}, which is not a finite number.")
        return float(value)

    score = result if isinstance(result, Score) else Score(result)
    try:
        plain = {
            "reward": number(score.reward),
            "metrics": {name: number(value) for name, value in score.metrics.items()},
            "policy_rewards": {name: number(value) for name, value in score.policy_rewards.items()},
            "turn_rewards": {turn: number(value) for turn, value in score.turn_rewards.items()},
            "token_rewards": {turn: list(map(number, values)) for turn, values in score.token_rewards.items()},
        }
        return msgspec.convert(vars(score) | plain, Score)
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise NotAScore(f"{who} returned a Score with a field of the wrong type: {error}") from error
