"""The checksum of a version, which follows from its parent's at the cost of only what changed.

A tensor is read as a matrix of unsigned integers, whose columns are its last dimension. Its hash is the sum, modulo
2**64, of each element times a weight for its row and a weight for its column. The weights are odd and pseudo-random, so
any one wrong element changes the hash. Because it is a sum, each rank can hash its own shards, and a change adds to it.
"""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from longrein.weights.codec import Bits, TensorChange

HASH_MODULUS = 2**64
_PREFIX = "2-"
"""The start of a checksum of this kind. Those of format 1 are hex digits alone, and hash each tensor's bytes."""
_ROW_SEED = 0
_COLUMN_SEED = 2**63


class TensorDigest(NamedTuple):
    """What a version's checksum covers of one tensor. It hashes these as JSON lists, so the fields' order is fixed."""

    name: str
    dtype: str
    shape: list[int]
    hash: str


def checksum_of(digests: Iterable[TensorDigest]) -> str:
    """Compute the checksum of a version from its tensors, in any order."""
    return _PREFIX + format_1_checksum_of(digests)


def format_1_checksum_of(digests: Iterable[TensorDigest]) -> str:
    """Compute a checksum as format 1 has it, from digests whose hashes are `hash_arrays` of the tensors."""
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(digests)).encode())


def is_format_1(checksum: str) -> bool:
    """Say whether a checksum is of a version that was stored in format 1."""
    return not checksum.startswith(_PREFIX)


def digest_of(name: str, dtype: str, shape: Sequence[int], hashed: int) -> TensorDigest:
    """Describe a tensor whose `tensor_hash` is known."""
    return TensorDigest(name=name, dtype=dtype, shape=list(shape), hash=f"{hashed:016x}")


def tensor_hash(bits: Bits, shape: Sequence[int]) -> int:
    """Hash a whole tensor."""
    return box_hash(bits, shape, [slice(0, size) for size in shape])


def box_hash(bits: Bits, shape: Sequence[int], box: Sequence[slice]) -> int:
    """Compute what the elements in a box add to the hash of a tensor that has this whole shape."""
    if not len(bits):
        return 0
    row_weights, column_weights = _weights_for(shape)
    if shape:
        row_weights = row_weights.reshape(shape[:-1])[tuple(box[:-1])].ravel()
        column_weights = column_weights[box[-1]]
    row_sums = np.einsum("ij,j->i", bits.reshape(len(row_weights), -1), column_weights)
    return int(np.dot(row_sums, row_weights))


def hash_increase(change: TensorChange, shape: Sequence[int]) -> int:
    """Compute what a change adds to the hash of a tensor that has this shape."""
    row_weights, column_weights = _weights_for(shape)
    rows = change.indices // len(column_weights)
    columns = change.indices - rows * len(column_weights)
    differences = np.subtract(change.new, change.old, dtype=np.uint64)
    return int(np.dot(differences, row_weights[rows] * column_weights[columns]))


def _weights_for(shape: Sequence[int]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    return _weights(_ROW_SEED, math.prod(shape[:-1])), _weights(_COLUMN_SEED, math.prod(shape[-1:]))


@functools.lru_cache(maxsize=64)
def _weights(seed: int, count: int) -> NDArray[np.uint64]:
    """Return the first outputs of the SplitMix64 generator, each with its lowest bit set."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    weights: NDArray[np.uint64] = (state ^ (state >> 31)) | 1
    return weights
