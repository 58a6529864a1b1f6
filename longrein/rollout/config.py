"""The `[rollout]` and `[online]` tables, and the part of `[eval]` that takes the place of `[rollout]`'s."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longrein.config.base import Config, ScoreNeutral, Timeout


class RolloutConfig(Config):
    groups_per_step: PositiveInt = 8
    """Tasks in each training step."""
    group_size: int = Field(8, ge=2)
    """Episodes of each task."""
    max_staleness: NonNegativeInt = 1
    """How many steps may pass between sampling a token and training on it. 0 is synchronous."""
    on_stale: Literal["wait", "drop"] = "wait"
    """When a slow group would pass that bound. Dropping it is faster, and never trains the longest episodes."""
    concurrency: ScoreNeutral[PositiveInt] = 32
    """Episodes at one time."""
    prepare_ahead: ScoreNeutral[PositiveInt | None] = None
    """Sandboxes that wait, ready, for a slot. By default as many as `concurrency`."""
    temperature: PositiveFloat = 1.0
    max_tokens: PositiveInt | None = None
    """In one reply. The harness's own limit and the context also hold."""
    max_turns: PositiveInt = 500
    """Model calls in one episode."""
    timeout: Timeout[PositiveFloat] = 1800
    """Seconds that the agent has, not counting its waits for the model."""
    retries: ScoreNeutral[NonNegativeInt] = 2
    """How often an episode is tried again after a fault."""


class EvalOverrides(Config):
    """An evaluation's own sampling and limits. A limit that it leaves out is `[rollout]`'s."""

    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, lt=2**30)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    max_tokens: PositiveInt | None = None
    max_turns: PositiveInt | None = None
    timeout: Timeout[PositiveFloat | None] = None


NO_OVERRIDES = EvalOverrides()


class OnlineConfig(Config):
    expire_after: PositiveFloat = 3600
    """Seconds that an episode may go without a call or its reward, and that a short group waits for more."""
