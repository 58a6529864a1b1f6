"""A span: one stretch of time in an episode or a run."""

from typing import Annotated

import msgspec

_Id = Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{16})?$")]
Attributes = dict[str, str | bool | int | float]


class Span(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A named stretch of time, as in OpenTelemetry. Spans form a tree through `id` and `parent`."""

    name: str
    started: float
    """When it began, in seconds since the epoch."""
    ended: float
    id: _Id = ""
    """An id of 16 hex digits, if other spans lie under it."""
    parent: _Id = ""
    """The id of the span above. It is empty right under an episode, and at the top of the run."""
    process: str = ""
    attributes: Attributes = {}
    error: str | None = None
    """The error that ended it, if one did."""

    @property
    def seconds(self) -> float:
        """How long it lasted."""
        return self.ended - self.started
