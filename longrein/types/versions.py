"""A version: one state of a policy's weights."""

from typing import Any

import msgspec

from longrein.types.errors import LongreinError


class Version(msgspec.Struct, frozen=True):
    """One published state of a policy's weights."""

    policy: str
    """The id of the policy."""
    number: int
    """The version's number. It is never used twice in a run, so numbers skip where a resume rolled versions back."""
    parent: int | None
    """The number of the version that this one's delta applies to. None for the first."""
    checksum: str
    """The checksum of all its tensors, by which an engine proves that it holds them."""
    step: int
    """How many steps led here. Staleness is a difference of these."""


class LoRAMetadata(msgspec.Struct, frozen=True):
    """The description of a policy whose versions are of a LoRA adapter, and not of the whole model."""

    config: dict[str, Any]
    """The adapter's config, as peft writes it."""
    base: str
    """The fingerprint of the model that it adapts."""

    def check_base(self, fingerprint: str, whose: str) -> None:
        """Refuse a model that is not the one which the adapter was trained on. `whose` names it in the message."""
        if fingerprint != self.base:
            raise LongreinError(f"{whose} is not the one that this run's adapter is for. Use the run's own model.")
