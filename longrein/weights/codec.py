"""The delta of one tensor: which elements changed, and by how much their bit patterns moved.

An optimizer step moves about one bf16 weight in a hundred, nearly always to a neighboring value. So the gaps between
changed indices and the differences are both small numbers. The differences are zigzagged (0, -1, 1, -2 become 0, 1, 2,
3), so that small negative ones have zeros in their high bytes too. Both are then split into byte planes (all the first
bytes, then all the second bytes), which zstd compresses well.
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
    """A delta or snapshot is damaged, or is not for the weights that it was applied to."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path
        """The file of a weight store that is at fault, where that is known."""


def encode(old: Bits, new: Bits) -> bytes | None:
    """Encode the change from one state of a tensor to the next. Returns None if nothing changed."""
    changed = np.flatnonzero(old != new)
    if not len(changed):
        return None
    gaps = np.diff(changed, prepend=0).astype(_GAP)
    differences = (new[changed] - old[changed]).view(f"<i{old.itemsize}")
    zigzag = (differences << 1) ^ (differences >> (8 * old.itemsize - 1))
    compressor = zstandard.ZstdCompressor(level=1).compressobj(len(changed) * (_GAP.itemsize + old.itemsize))
    blocks = []
    for values in (gaps, zigzag):
        for plane in values.view(np.uint8).reshape(len(changed), -1).T:
            # Each plane has its own statistics, so it gets its own block and entropy table.
            blocks.append(compressor.compress(plane.tobytes()))
            blocks.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join(blocks) + compressor.flush()


def decode(old: Bits, delta: bytes) -> tuple[NDArray[np.uint64], Bits]:
    """Decode a change to a tensor. Returns the indices that changed, and their new bit patterns."""
    plane_count = _GAP.itemsize + old.itemsize
    try:
        if not 0 < zstandard.frame_content_size(delta) <= len(old) * plane_count:
            raise CorruptWeights("it changes more elements than the tensor has")
        planes = np.frombuffer(zstandard.decompress(delta), np.uint8).reshape(plane_count, -1)
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptWeights(f"it cannot be unpacked ({error})") from error
    changed = _join_planes(planes[: _GAP.itemsize], _GAP).cumsum()
    if changed.max() >= len(old):
        raise CorruptWeights("it changes an element outside the tensor")
    zigzag = _join_planes(planes[_GAP.itemsize :], old.dtype)
    differences = (zigzag >> 1) ^ -(zigzag & 1)
    return changed, old[changed] + differences


def _join_planes(planes: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[Any]:
    return planes.T.copy().view(dtype).ravel()
