"""A version: one state of a policy's weights."""

from typing import Any

import msgspec

from longrein.types.errors import LongreinError


class Version(msgspec.Struct, frozen=True):
    policy: str
    number: int
    """Never used twice in a run, so numbers skip where a resume rolled versions back."""
    parent: int | None
    checksum: str
    step: int
    """How many steps led here. Staleness is a difference of these."""


class LoRAMetadata(msgspec.Struct, frozen=True):
    """What a policy's versions are, if they are of a LoRA adapter and not of the whole model."""

    config: dict[str, Any]
    """peft's."""
    base: str
    """The fingerprint of the model that it adapts."""

    def check_base(self, fingerprint: str, whose: str) -> None:
        if fingerprint != self.base:
            raise LongreinError(f"{whose} is not the one that this run's adapter is for. Use the run's own model.")
