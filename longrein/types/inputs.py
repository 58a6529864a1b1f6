"""What a model reads: token ids, and the media that some of those ids stand for."""

from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from longrein.types.errors import LongreinError
from longrein.types.media import MediaSpan
from longrein.types.turns import Ids, as_ids, hash_arrays

PrefixKeys = NDArray[np.signedinteger[Any]]
"""One number for each position of an input. See `ModelInput.prefix_keys`."""


class ModelInput(msgspec.Struct, frozen=True, eq=False):
    """The token ids that a model reads, with the media that their placeholders stand for.

    Two pictures of one size have the same ids. So whatever asks whether two inputs begin alike (the token tree, the
    packer, a KV cache, the prompt hash) compares `prefix_keys()`, and never `ids`. A part that cannot handle media
    takes the ids through `text_ids()`, which refuses an input that has any.
    """

    ids: Ids
    media: tuple[MediaSpan, ...] = ()
    """The spans, in order. They do not overlap."""

    def __post_init__(self) -> None:
        previous_end = 0
        for span in self.media:
            if not previous_end <= span.start < span.end <= len(self.ids):
                raise ValueError(f"{span} is empty, out of order, or outside the input's {len(self.ids)} tokens.")
            previous_end = span.end

    def __len__(self) -> int:
        return len(self.ids)

    def prefix_keys(self) -> PrefixKeys:
        """Return a key for each position, such that two inputs share a prefix just as far as their keys agree.

        The key of a text token is its id, so text alone costs nothing. The keys of a span are negative, and each
        depends on the whole span, so a span is shared whole or not at all. They do not depend on where the span
        starts: the keys of a slice are that slice of the keys.
        """
        if not self.media:
            return self.ids
        keys = self.ids.astype("<i8")
        for span in self.media:
            identity = span.content_hash.encode() + self.ids[span.start : span.end].tobytes()
            first_key = xxhash.xxh3_64_intdigest(identity) >> 2  # It leaves room for the offsets and the sign.
            keys[span.start : span.end] = ~(first_key + np.arange(span.length))
        return keys

    def digest(self) -> str:
        """Hash the input. For text alone this is the hash of its ids, as every stored turn has it."""
        return hash_arrays(self.prefix_keys())

    def text_ids(self, reader: str) -> Ids:
        """Return the ids for a reader that takes only text, such as "The trajectory store". Media is refused."""
        if self.media:
            raise LongreinError(f"{reader} takes only text, and this input has an image, a sound or a video.")
        return self.ids

    def between(self, start: int, end: int) -> "ModelInput":
        """Return the positions from `start` up to `end`. A cut inside a media span is an error."""
        media = []
        for span in self.media:
            if span.start < start < span.end or span.start < end < span.end:
                raise ValueError(f"A cut from {start} to {end} would split {span}.")
            if start <= span.start and span.end <= end:
                media.append(span.shifted(-start))
        return ModelInput(self.ids[start:end], tuple(media))

    def followed_by(self, ids: Any) -> "ModelInput":
        """Return the input with more text tokens at its end."""
        return ModelInput(np.concatenate([self.ids, as_ids(ids)]), self.media)


def concatenate_inputs(pieces: list[ModelInput]) -> ModelInput:
    """Join inputs end to end."""
    media: list[MediaSpan] = []
    offset = 0
    for piece in pieces:
        if piece.media:
            media += [span.shifted(offset) for span in piece.media]
        offset += len(piece.ids)
    return ModelInput(np.concatenate([piece.ids for piece in pieces]), tuple(media))
