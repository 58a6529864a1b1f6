"""A span: one stretch of time in an episode or a run."""

from typing import Annotated

import msgspec

_Id = Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{16})?$")]
Attributes = dict[str, str | bool | int | float]


class Span(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    started: float
    """Like `ended`, in seconds since the epoch."""
    ended: float
    id: _Id = ""
    """16 hex digits, if other spans lie under it."""
    parent: _Id = ""
    """Empty for a span that lies right under its episode, or at the top of the run."""
    process: str = ""
    attributes: Attributes = {}
    error: str | None = None

    @property
    def seconds(self) -> float:
        return self.ended - self.started
