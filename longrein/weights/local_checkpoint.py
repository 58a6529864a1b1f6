"""A policy's weights as one safetensors file that deltas patch in place. It needs no torch."""

import functools
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from longrein.runtime.files import check_format
from longrein.types.errors import LongreinError
from longrein.types.turns import hash_arrays
from longrein.weights import codec
from longrein.weights.codec import Bits, CorruptWeights

DELTA_FORMAT = 1
_BYTES_PER_ELEMENT = {
    "F64": 8,
    "F32": 4,
    "F16": 2,
    "BF16": 2,
    "F8_E4M3": 1,
    "F8_E5M2": 1,
    "I64": 8,
    "I32": 4,
    "I8": 1,
    "U8": 1,
    "BOOL": 1,
}
_HEADER_SIZE_BYTES = 8
"""A safetensors file starts with the size of its JSON header, in so many bytes."""


class TensorDigest(NamedTuple):
    """What a version's checksum covers of one tensor. It hashes these as JSON lists, so the fields' order is fixed."""

    name: str
    dtype: str
    shape: list[int]
    hash: str


@dataclass(frozen=True)
class NamedTensor:
    """One tensor of a model, as raw bits, in a form that belongs to no framework."""

    name: str
    """Its name in the model's Hugging Face files."""
    dtype: str
    """Its dtype as safetensors spells it, such as "BF16"."""
    shape: tuple[int, ...]
    """Its whole shape, however the ranks split it."""
    source: Bits | Callable[[], Bits]
    """Its bits, as a flat NumPy array of unsigned integers of the dtype's width, such as uint16 for "BF16". It may be a
    function that fetches them from a GPU, which only the rank that encodes the tensor calls."""

    @functools.cached_property
    def bits(self) -> Bits:
        """Its elements, flat, as unsigned integers of the dtype's width."""
        if self.dtype not in _BYTES_PER_ELEMENT:
            known = ", ".join(_BYTES_PER_ELEMENT)
            raise LongreinError(f"The exported tensor {self.name} has the dtype {self.dtype!r}. Choose from: {known}.")
        bits = self.source() if callable(self.source) else self.source
        unsigned = np.dtype(f"<u{_BYTES_PER_ELEMENT[self.dtype]}")
        count = math.prod(self.shape)
        if bits.dtype != unsigned or bits.shape != (count,):
            raise LongreinError(
                f"The exported tensor {self.name} is {self.dtype} {list(self.shape)}, so its `source` must be its bits "
                f"as a flat NumPy array of {count} {unsigned}, not {bits.dtype} {list(bits.shape)}."
            )
        return bits


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return each tensor's entry in a safetensors file's header, and the place from which their offsets count."""
    with safetensors.safe_open(path, "numpy"):
        pass  # The library checks the layout. It does not give offsets, so we read those ourselves.
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    return header, _HEADER_SIZE_BYTES + header_size


def write_snapshot(path: Path, tensors: Iterable[NamedTensor]) -> None:
    """Write a safetensors file, holding one tensor in memory at a time. The library would need them all at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    with tempfile.TemporaryFile(dir=path.parent) as data, path.open("wb") as file:
        for tensor in tensors:
            offsets = [data.tell(), data.tell() + tensor.bits.nbytes]
            header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
            data.write(tensor.bits.data)
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)  # The data must be aligned.
        file.write(len(encoded).to_bytes(_HEADER_SIZE_BYTES, "little") + encoded)
        data.seek(0)
        shutil.copyfileobj(data, file)


def write_delta(path: Path, parent: str, checksum: str, changes: dict[str, bytes]) -> None:
    """Write a delta file, which takes the weights with the checksum `parent` to those with `checksum`.

    It is a safetensors file with one array of bytes, from `codec.encode`, for each tensor that changed.
    """
    header = {"longrein_delta": str(DELTA_FORMAT), "parent": parent, "checksum": checksum}
    arrays = {name: np.frombuffer(change, np.uint8) for name, change in changes.items()}
    safetensors.numpy.save_file(arrays, path, header)


def checksum_of(digests: Iterable[TensorDigest]) -> str:
    """Compute the checksum of a version from its tensors, in any order."""
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(digests)).encode())


class LocalCheckpoint:
    """A safetensors file on a local disk that is changed in place, with the hash of each of its tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._header, self._data_start = read_header(path)
        except safetensors.SafetensorError as error:
            raise CorruptWeights(f"{path} is not a whole snapshot: {error}") from error
        self._hashes = {name: hash_arrays(self.bits(name)) for name in self._header}

    @property
    def checksum(self) -> str:
        """The checksum of the weights that the file holds."""
        return checksum_of(self.digests())

    def digests(self) -> list[TensorDigest]:
        """Describe each tensor that the file holds."""
        return self._digests_with(self._hashes)

    def bits(self, name: str) -> Bits:
        """Map one tensor, for reading and writing. It is unmapped when dropped, so memory follows the largest one."""
        if name not in self._header:
            raise CorruptWeights(f"the model has no tensor {name}")
        start, end = self._header[name]["data_offsets"]
        width = _BYTES_PER_ELEMENT[self._header[name]["dtype"]]
        return np.memmap(self.path, f"<u{width}", "r+", self._data_start + start, (end - start) // width)

    def move_to(self, path: Path) -> None:
        """Rename the file, which saves hashing it again."""
        self.path = self.path.replace(path)

    def advance(self, tensors: Iterable[NamedTensor]) -> dict[str, bytes]:
        """Overwrite the file with these tensors. Returns the changes that take another copy the same way."""
        changes = {}
        missing = set(self._header)
        for tensor in tensors:
            missing.discard(tensor.name)
            old = self.bits(tensor.name)
            change = codec.encode(old, tensor.bits)
            if change is not None:
                changes[tensor.name] = change
                old[:] = tensor.bits
                self._hashes[tensor.name] = hash_arrays(tensor.bits)
        if missing:
            raise CorruptWeights(f"The exported weights lack {min(missing)}.")
        return changes

    def apply(self, delta_path: Path, checksum: str) -> None:
        """Apply a delta whole, or raise and change nothing. `checksum` is what it must lead to."""
        try:
            parent, changes = _read_delta(delta_path)
            if parent != self.checksum:
                raise CorruptWeights("it was made for other weights than these")
            hashes = dict(self._hashes)
            for name, change in changes.items():
                hashes[name] = hash_arrays(_patched(np.array(self.bits(name)), change))  # A trial, on a copy.
            if checksum_of(self._digests_with(hashes)) != checksum:
                raise CorruptWeights("the result has the wrong checksum")
        except (safetensors.SafetensorError, CorruptWeights) as error:
            raise CorruptWeights(f"The delta {delta_path} is damaged: {error}.", delta_path) from error
        for name, change in changes.items():
            _patched(self.bits(name), change)
        self._hashes = hashes

    def _digests_with(self, hashes: dict[str, str]) -> list[TensorDigest]:
        return [
            TensorDigest(name=name, dtype=entry["dtype"], shape=entry["shape"], hash=hashes[name])
            for name, entry in self._header.items()
        ]


def _read_delta(path: Path) -> tuple[str | None, dict[str, bytes]]:
    """Read a delta file. Returns the checksum of the weights that it was made for, and each tensor's change."""
    changes = {}
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata() or {}
        for name in file.keys():  # noqa: SIM118  # It is no dict.
            if file.get_slice(name).get_dtype() != "U8":
                raise CorruptWeights("it holds something other than bytes")
            changes[name] = file.get_tensor(name).tobytes()
    if not header.get("longrein_delta", "").isdecimal():
        raise CorruptWeights("it does not give its format")
    check_format(header["longrein_delta"], str(DELTA_FORMAT), path)
    return header.get("parent"), changes


def _patched(bits: Bits, change: bytes) -> Bits:
    """Apply one tensor's change in place, and return the tensor."""
    indices, values = codec.decode(bits, change)
    bits[indices] = values
    return bits
