"""A version: one state of a policy's weights."""

import msgspec


class Version(msgspec.Struct, frozen=True):
    policy: str
    number: int
    """Never used twice in a run, so numbers skip where a resume rolled versions back."""
    parent: int | None
    checksum: str
    step: int
    """How many steps led here. Staleness is a difference of these."""
