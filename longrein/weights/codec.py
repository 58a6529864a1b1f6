"""The delta of one tensor: which elements changed, and by how much their bit patterns moved.

An optimizer step moves about one bf16 weight in a hundred, nearly always to a neighbouring value. So the gaps
between changed indices and the zigzagged differences are both small, and compress well byte plane by byte plane.
"""

from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from longrein.types.errors import LongreinError

Bits = NDArray[Any]
"""A tensor's elements, flat, as unsigned integers of the same width."""

_GAP = np.dtype("<u8")


class CorruptWeights(LongreinError):
    """A delta or snapshot is damaged, or is not for the weights it was applied to."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path
        """The file of a weight store that is at fault, where that is known."""


def encode(old: Bits, new: Bits) -> bytes | None:
    """None when nothing changed."""
    changed = np.flatnonzero(old != new)
    if not len(changed):
        return None
    gaps = np.diff(changed, prepend=0).astype(_GAP)
    moves = (new[changed] - old[changed]).view(f"<i{old.itemsize}")
    zigzag = (moves << 1) ^ (moves >> (8 * old.itemsize - 1))
    compressor = zstandard.ZstdCompressor(level=1).compressobj(len(changed) * (_GAP.itemsize + old.itemsize))
    blocks = []
    for values in (gaps, zigzag):
        for plane in values.view(np.uint8).reshape(len(changed), -1).T:
            # Each plane has its own statistics, so it gets its own block and entropy table.
            blocks += [
                compressor.compress(plane.tobytes()),
                compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK),
            ]
    return b"".join(blocks) + compressor.flush()


def decode(old: Bits, delta: bytes) -> tuple[NDArray[np.uint64], Bits]:
    """The changed indices and their new bit patterns."""
    width = _GAP.itemsize + old.itemsize
    try:
        if not 0 < zstandard.frame_content_size(delta) <= len(old) * width:
            raise CorruptWeights("it changes more elements than the tensor has")
        planes = np.frombuffer(zstandard.decompress(delta), np.uint8).reshape(width, -1)
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptWeights(f"it cannot be unpacked ({error})") from error
    changed = planes[: _GAP.itemsize].T.copy().view(_GAP).ravel().cumsum()
    if changed.max() >= len(old):
        raise CorruptWeights("it changes an element outside the tensor")
    zigzag = planes[_GAP.itemsize :].T.copy().view(old.dtype).ravel()
    return changed, old[changed] + ((zigzag >> 1) ^ -(zigzag & 1))
