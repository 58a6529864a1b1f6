"""The `[rollout]` and `[online]` tables, and the part of `[eval]` that takes the place of `[rollout]`'s."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longrein.config.base import Config, ScoreNeutral, Timeout


class RolloutConfig(Config):
    """The `[rollout]` table: how many episodes run, under which limits, and how old they may be when trained.

    Each step trains on `groups_per_step` tasks, and each task is run `group_size` times so that the rewards can be
    compared. Episodes for later steps run while the trainer works, as far ahead as `max_staleness` allows.
    """

    groups_per_step: PositiveInt = 8
    """The number of tasks that each training step learns from."""
    group_size: int = Field(8, ge=2)
    """The number of episodes that are run on each task, whose rewards are compared with each other.

    A group is trained if two or more of them are scored.
    """
    max_staleness: NonNegativeInt = 1
    """The most steps that may pass between sampling a token and training on it. With 0, training is synchronous."""
    on_stale: Literal["wait", "drop"] = "wait"
    """What happens when a slow group would pass `max_staleness`. "wait" holds the step until the group ends. "drop"
    leaves the group out, which is faster, but never trains on the longest episodes."""
    concurrency: ScoreNeutral[PositiveInt] = 32
    """The most agents that run at one time."""
    prepare_ahead: ScoreNeutral[PositiveInt | None] = None
    """The number of sandboxes that are kept ready for the next episodes. By default it is `concurrency`."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of training episodes.

    It replaces the one that the harness asks for, and the harness's top-p, top-k and penalties are turned off.
    """
    max_tokens: PositiveInt | None = None
    """The most tokens in one reply of the model. The harness's own limit and the context window also hold."""
    max_turns: PositiveInt = 500
    """The most model calls in one episode."""
    timeout: Timeout[PositiveFloat] = 1800
    """The seconds that an agent has for a task, not counting its waits for the model."""
    retries: ScoreNeutral[NonNegativeInt] = 2
    """How often an episode is tried again after a fault, such as a failed engine or sandbox."""


class EvalOverrides(Config):
    """An evaluation's own sampling settings and limits.

    A limit that is left out is taken from `[rollout]`. Training never truncates its sampling, so `top_p`, `top_k` and
    `presence_penalty` exist only here.
    """

    top_p: float | None = Field(None, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this. It needs a temperature above 0."""
    top_k: int | None = Field(None, ge=1, lt=2**30)
    """Sample only from this many of the likeliest tokens. It needs a temperature above 0."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """The amount that is subtracted from the logit of each token that the reply already has."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one reply of the model, in place of `rollout.max_tokens`."""
    max_turns: PositiveInt | None = None
    """The most model calls in one episode, in place of `rollout.max_turns`."""
    timeout: Timeout[PositiveFloat | None] = None
    """The seconds that an agent has for a task, in place of `rollout.timeout`."""


NO_OVERRIDES = EvalOverrides()


class OnlineConfig(Config):
    """The `[online]` table, which makes a run learn from agents that run elsewhere.

    The run starts no episodes of its own. Outside agents open episodes at its gateway and send their rewards there, and
    a step is taken whenever enough rewards have arrived.
    """

    expire_after: PositiveFloat = 3600
    """The seconds that an episode may go without a model call or its reward before it expires. A group that has fewer
    than `rollout.group_size` episodes also waits this long for more, and is then trained as it is."""
