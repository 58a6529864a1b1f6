"""The delta of one tensor: which elements changed, and by how much their bit patterns moved.

An optimizer step moves about one bf16 weight in a hundred, nearly always to a neighboring value. So the gaps between
changed indices and the differences are both small numbers. The differences are zigzagged (0, -1, 1, -2 become 0, 1, 2,
3), so that small negative ones have zeros in their high bytes too. Both are then split into byte planes (all the first
bytes, then all the second bytes), which zstd compresses well.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from longrein.types.errors import LongreinError

Bits = NDArray[Any]
"""A tensor's elements, flat, as unsigned integers of the same width."""
FlatIndices = NDArray[np.int64]
"""Places among a tensor's flat elements."""

_GAP = np.dtype("<u8")


class CorruptWeights(LongreinError):
    """A delta or snapshot is damaged, or is not for the weights that it was applied to."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path
        """The file of a weight store that is at fault, where that is known."""


@dataclass(frozen=True, kw_only=True)
class TensorChange:
    """The elements of one tensor that differ between two versions, or those of them that lie in one shard."""

    name: str
    """The tensor's name in the model's Hugging Face files."""
    indices: FlatIndices
    """The elements' places in the whole tensor, in rising order."""
    old: Bits
    new: Bits


def encode(change: TensorChange) -> bytes:
    """Encode a change of at least one element, as one part of a delta."""
    count = len(change.indices)
    width = change.old.itemsize
    gaps = change.indices.astype(_GAP)
    gaps[1:] -= change.indices[:-1].view(_GAP)
    differences = (change.new - change.old).view(f"<i{width}")
    zigzag = (differences << 1) ^ (differences >> (8 * width - 1))
    compressor = zstandard.ZstdCompressor(level=1).compressobj(count * (_GAP.itemsize + width))
    blocks = []
    for values in (gaps, zigzag.view(change.old.dtype)):
        planes = _split_planes(values)
        # The lowest bytes have their own statistics, so they get their own block. The others are mostly zeros.
        for block in (planes[:1], planes[1:]):
            blocks.append(compressor.compress(block.ravel().data))
            blocks.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join(blocks) + compressor.flush()


def decode(name: str, old: Bits, parts: Sequence[bytes]) -> TensorChange:
    """Decode all the parts of one tensor's change. Of `old`, the tensor before it, only what changes is read."""
    if not parts:
        raise CorruptWeights("it names a tensor and gives no change")
    decoded = []
    unchanged = len(old)
    for part in parts:
        decoded.append(_decode_part(old, part, unchanged))
        unchanged -= len(decoded[-1][0])
    indices = np.concatenate([indices for indices, _ in decoded])
    differences = np.concatenate([differences for _, differences in decoded])
    if not _is_rising(indices):  # The parts are in any order, and shards of columns interleave.
        order = np.argsort(indices, kind="stable")
        indices = indices[order]
        differences = differences[order]
        if not _is_rising(indices):
            raise CorruptWeights("it changes an element twice")
    before = np.asarray(old[indices])
    return TensorChange(name=name, indices=indices, old=before, new=before + differences)


def count_changes(parts: Sequence[bytes], width: int) -> int:
    """Count the elements that the parts say they change, in a tensor of `width` bytes each, without unpacking them."""
    try:
        return sum(map(zstandard.frame_content_size, parts)) // (_GAP.itemsize + width)
    except zstandard.ZstdError as error:
        raise CorruptWeights(f"it cannot be unpacked ({error})") from error


def _is_rising(indices: FlatIndices) -> bool:
    return bool((indices[1:] > indices[:-1]).all())


def _decode_part(old: Bits, part: bytes, most_changes: int) -> tuple[FlatIndices, Bits]:
    """Return the indices that one part changes, and what it adds to the bit patterns there."""
    plane_count = _GAP.itemsize + old.itemsize
    try:
        if not 0 < zstandard.frame_content_size(part) <= most_changes * plane_count:
            raise CorruptWeights("it changes more elements than the tensor has")
        planes = np.frombuffer(zstandard.decompress(part), np.uint8).reshape(plane_count, -1)
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptWeights(f"it cannot be unpacked ({error})") from error
    changed = _join_planes(planes[: _GAP.itemsize], _GAP).cumsum()
    if changed.max() >= len(old):
        raise CorruptWeights("it changes an element outside the tensor")
    zigzag = _join_planes(planes[_GAP.itemsize :], old.dtype)
    return changed.view(np.int64), (zigzag >> 1) ^ -(zigzag & 1)


def _split_planes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the byte planes of unsigned numbers, as rows. Only those that the largest number reaches are copied."""
    planes = np.zeros((values.itemsize, len(values)), np.uint8)
    used = (int(values.max()).bit_length() + 7) // 8
    planes[:used] = values.view(np.uint8).reshape(len(values), -1).T[:used]
    return planes


def _join_planes(planes: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Put numbers together from their byte planes. Most of the high planes are all zeros, and are passed over."""
    values: NDArray[Any] = planes[0].astype(dtype)
    for place in np.flatnonzero(planes[1:].max(axis=1)).tolist():
        values |= np.left_shift(planes[1 + place], 8 * (1 + place), dtype=dtype)
    return values
