"""Where images, sounds and videos sit among a model's tokens."""

import msgspec


class MediaSpan(msgspec.Struct, frozen=True, kw_only=True):
    """A run of placeholder tokens that stands for one image, sound or video."""

    start: int
    """The position of the first placeholder."""
    length: int
    content_hash: str
    """A hash of the media's bytes, and of any setting that changes how the model sees them."""

    @property
    def end(self) -> int:
        """The position after the last placeholder."""
        return self.start + self.length

    def shifted(self, offset: int) -> "MediaSpan":
        """Return the same span, `offset` positions later."""
        return msgspec.structs.replace(self, start=self.start + offset)
