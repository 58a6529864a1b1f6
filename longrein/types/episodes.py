"""Episodes and groups."""

from collections.abc import Container
from typing import Annotated, Any, Literal

import msgspec

from longrein.types.errors import EpisodeStage
from longrein.types.side_calls import SideRule, check_rule
from longrein.types.spans import Span

EpisodeStatus = Literal["open", "closed", "finished", "failed", "expired"]
"""A closed episode's key is revoked and its reward is still to come. A failed or expired one never gets any."""
Positive = Annotated[int, msgspec.Meta(ge=1)]


class EpisodeSettings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What an episode is opened with: the body of `POST /episodes`."""

    task: str | None = None
    """The id of the task, if the episode has one."""
    group: str | None = None
    """The id of the group within which its reward is compared."""
    evaluation: bool = False
    """Whether it is an evaluation episode, which holds one weight version and is never trained."""
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """The temperature in place of the harness's.

    It turns off the harness's top-p, top-k, seed, penalties and biases.
    """
    max_tokens: Positive | None = None
    """The most tokens in one reply."""
    max_turns: Positive | None = None
    """The most model calls in the episode."""
    side_calls: tuple[SideRule, ...] = ()
    """The rules that tell which calls are the harness's housekeeping, and are never trained."""
    side_model: str | None = None
    """A litellm model that answers the side calls in the policy's place."""
    model: str | None = None
    """The model that answers, in place of the one that the harness names."""
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    """The top-p of an evaluation that has a temperature. The next two fields are only for such episodes too."""
    top_k: Annotated[int, msgspec.Meta(ge=1, lt=2**30)] | None = None
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] | None = None

    def __post_init__(self) -> None:
        is_sampled_evaluation = self.evaluation and self.temperature is not None
        if (self.top_p or self.top_k or self.presence_penalty) and not is_sampled_evaluation:
            raise ValueError("top_p, top_k and presence_penalty need a temperature, and evaluation set to true")
        for rule in self.side_calls:
            check_rule(rule)
        if self.side_model and not self.side_calls:
            raise ValueError("a side_model needs side_calls, the rules that say which calls it gets")


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How an episode ended: the body of `POST /episodes/{id}/finish`."""

    reward: float | None = None
    """The reward of the whole episode."""
    fault: str | None = None
    """The cause, in place of a reward, when the episode failed through no doing of the agent's."""
    turn_rewards: dict[int, float] = {}
    """The rewards that are placed on turns, by the turn's number."""
    token_rewards: dict[int, list[float]] = {}
    """The rewards that are placed on tokens: by the turn's number, one for each token that it sampled."""
    metrics: dict[str, float] = {}
    logs: dict[str, str] = {}
    """The texts to keep with the episode, by name, such as the harness's output."""
    spans: tuple[Span, ...] = ()
    fault_stage: EpisodeStage | None = None
    policy_rewards: dict[str, float] = {}
    """The rewards of the policies that have their own, in place of `reward`."""

    def for_policy(self, policy: str, own_turns: Container[int]) -> "Outcome":
        """Return the outcome as one policy sees it, given the numbers of that policy's turns.

        A policy with a reward of its own has no share in what is placed on the others' turns.
        """
        if policy not in self.policy_rewards:
            return self
        placed = {turn: reward for turn, reward in self.turn_rewards.items() if turn in own_turns}
        return msgspec.structs.replace(self, reward=self.policy_rewards[policy], turn_rewards=placed)


class EpisodeRecord(msgspec.Struct, frozen=True):
    """An episode as it is stored, without its turns. Its times are in seconds since the epoch."""

    id: str
    opened: float
    settings: EpisodeSettings = EpisodeSettings()
    status: EpisodeStatus = "open"
    outcome: Outcome = Outcome()
    ended: float | None = None

    def summary(self) -> dict[str, Any]:
        """Return all its fields in one flat dict, as the episode routes and exports give it."""
        fields = msgspec.structs.asdict(self)
        settings = msgspec.structs.asdict(fields.pop("settings"))
        outcome = msgspec.structs.asdict(fields.pop("outcome"))
        return settings | outcome | fields


class SampleRef(msgspec.Struct, frozen=True):
    """A reference to what one reward is for: a whole episode, one turn, or the turns with no reward of their own."""

    episode: str
    turn: int | Literal["all", "rest"] = "all"

    def reward(self, outcome: Outcome) -> float | None:
        """Return this sample's reward in its episode's outcome, or None if it has none."""
        return outcome.reward if isinstance(self.turn, str) else outcome.turn_rewards.get(self.turn)

    def covers(self, turn: int, outcome: Outcome) -> bool:
        """Return whether a turn of the episode belongs to this sample."""
        return turn not in outcome.turn_rewards if self.turn == "rest" else self.turn in ("all", turn)


Group = tuple[SampleRef, ...]
"""The samples whose rewards are compared with each other, such as the episodes of one task."""
