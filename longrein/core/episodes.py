"""Episodes and groups."""

from typing import Annotated, Any, Literal

import msgspec

Status = Literal["open", "closed", "finished", "failed"]
"""A closed episode's key is revoked and its reward is still to come. A failed one never gets a reward."""
Positive = Annotated[int, msgspec.Meta(ge=1)]


class EpisodeSettings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What an episode is opened with: the body of `POST /episodes`."""

    task: str | None = None
    group: str | None = None
    evaluation: bool = False
    """An evaluation episode holds one weight version and is never trained."""
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """Replaces the harness's temperature, and turns off its top-p, top-k, seed, penalties and biases."""
    max_tokens: Positive | None = None
    """The most tokens in one reply."""
    max_turns: Positive | None = None


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How an episode ended: the body of `POST /episodes/{id}/finish`."""

    reward: float | None = None
    fault: str | None = None
    """The cause, in place of a reward, when the episode failed through no doing of the agent's."""
    turn_rewards: dict[int, float] = {}
    metrics: dict[str, float] = {}
    logs: dict[str, str] = {}


class Episode(msgspec.Struct, frozen=True):
    id: str
    opened: float
    settings: EpisodeSettings = EpisodeSettings()
    status: Status = "open"
    outcome: Outcome = Outcome()
    ended: float | None = None

    def summary(self) -> dict[str, Any]:
        """As the episode routes and exports give it."""
        fields = msgspec.structs.asdict(self)
        return msgspec.structs.asdict(fields.pop("settings")) | msgspec.structs.asdict(fields.pop("outcome")) | fields


class Group(msgspec.Struct, frozen=True):
    """The scored episodes of one task, whose rewards are compared with each other."""

    id: str
    task: str
    episodes: tuple[str, ...]
