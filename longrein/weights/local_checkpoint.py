"""A policy's weights as one safetensors file that deltas patch in place. It needs no torch."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from longrein.types.errors import LongreinError
from longrein.types.turns import hash_arrays
from longrein.weights import checksums, codec
from longrein.weights.checksums import TensorDigest
from longrein.weights.codec import Bits, CorruptWeights, TensorChange
from longrein.weights.deltas import Delta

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


def bits_dtype(dtype: str) -> np.dtype[Any]:
    """Return the unsigned integers that hold the bits of a dtype, which is spelled as safetensors does."""
    return np.dtype(f"<u{_BYTES_PER_ELEMENT[dtype]}")


@dataclass(frozen=True, kw_only=True)
class TensorForm:
    """The form of a published tensor, which is the same in every version."""

    dtype: str
    shape: tuple[int, ...]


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
        unsigned = bits_dtype(self.dtype)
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


def header_bytes(header: dict[str, object]) -> bytes:
    """Encode what comes before the data in a safetensors file."""
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # The data must be aligned.
    return len(encoded).to_bytes(_HEADER_SIZE_BYTES, "little") + encoded


def write_snapshot(path: Path, tensors: Iterable[NamedTensor], layout: Mapping[str, TensorForm] | None = None) -> None:
    """Write a safetensors file. Given the tensors' `layout`, in their order, it holds one in memory at a time."""
    if layout is None:
        tensors = list(tensors)
        layout = {tensor.name: TensorForm(dtype=tensor.dtype, shape=tuple(tensor.shape)) for tensor in tensors}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, form in layout.items():
        end = start + math.prod(form.shape) * bits_dtype(form.dtype).itemsize
        header[name] = {"dtype": form.dtype, "shape": form.shape, "data_offsets": [start, end]}
        start = end
    with path.open("wb") as file:
        file.write(header_bytes(header))
        for name, tensor in zip_longest(layout, tensors):
            if tensor is None or tensor.name != name:
                raise LongreinError(f"The export must always have the same order, and {name} is not in its place.")
            file.write(tensor.bits.data)


class LocalCheckpoint:
    """A safetensors file on a local disk that is changed in place, with the hash of each of its tensors."""

    def __init__(self, path: Path, checksum: str | None = None) -> None:
        """Hash the whole file. With `checksum`, it must hold the version that has that checksum."""
        self.path = path
        try:
            self._header, self._data_start = read_header(path)
        except safetensors.SafetensorError as error:
            raise CorruptWeights(f"it is not whole ({error})") from error
        self._hashes = {
            name: checksums.tensor_hash(self.bits(name), entry["shape"]) for name, entry in self._header.items()
        }
        if checksum is not None and not self._leads_to([], self._hashes, checksum):
            raise CorruptWeights("it has the wrong checksum")
        self.checksum = checksum or checksums.checksum_of(self.digests())
        """The checksum of the weights that the file holds."""
        self._checked_hashes: dict[str, dict[str, int]] = {}
        """The tensors' hashes after the delta that was last checked, under the checksum that it leads to."""

    def digests(self) -> list[TensorDigest]:
        """Describe each tensor that the file holds."""
        return self._digests_with(self._hashes)

    def bits(self, name: str) -> Bits:
        """Map one tensor, for reading and writing. It is unmapped when dropped, so memory follows the largest one."""
        start, end, dtype = self._place_of(name)
        return np.memmap(self.path, dtype, "r+", start, (end - start) // dtype.itemsize)

    def move_to(self, path: Path) -> None:
        """Rename the file, which saves hashing it again."""
        self.path = self.path.replace(path)

    def apply(self, delta_path: Path, checksum: str) -> None:
        """Apply a delta file whole, or raise and change nothing. It must lead to `checksum`."""
        try:
            delta = Delta.read(delta_path)
            self.check(self.decode(delta), checksum)
        except CorruptWeights as error:
            raise CorruptWeights(f"The delta {delta_path} is damaged: {error}.", delta_path) from error
        self.write(self.decode(delta), checksum)

    def decode(self, delta: Delta) -> Iterator[TensorChange]:
        """Yield a delta's changes, one tensor at a time. Together they take about ten times the delta's memory."""
        if delta.parent != self.checksum:
            raise CorruptWeights("it was made for other weights than these")
        for name, parts in delta.parts.items():
            yield codec.decode(name, self.bits(name), parts)

    def check(self, changes: Iterable[TensorChange], checksum: str) -> None:
        """Raise unless the changes lead from these weights to `checksum`. Nothing is written."""
        if checksums.is_format_1(checksum):
            changes = list(changes)  # They are gone through twice.
        hashes = self._hashes_after(changes)
        if not self._leads_to(changes, hashes, checksum):
            raise CorruptWeights("the result has the wrong checksum")
        self._checked_hashes = {checksum: hashes}

    def write(self, changes: Iterable[TensorChange], checksum: str) -> None:
        """Write the changes that the last `check` passed for this checksum."""
        self._hashes = self._checked_hashes.pop(checksum)
        for change in changes:
            self.bits(change.name)[change.indices] = change.new
        self.checksum = checksum

    def _place_of(self, name: str) -> tuple[int, int, np.dtype[Any]]:
        """Return where a tensor's bytes start and end in the file, and the unsigned type of its bits."""
        if name not in self._header:
            raise CorruptWeights(f"the model has no tensor {name}")
        start, end = self._header[name]["data_offsets"]
        width = _BYTES_PER_ELEMENT[self._header[name]["dtype"]]
        return self._data_start + start, self._data_start + end, np.dtype(f"<u{width}")

    def _leads_to(self, changes: Iterable[TensorChange], hashes: dict[str, int], checksum: str) -> bool:
        if checksums.is_format_1(checksum):
            return self._format_1_checksum_after(changes) == checksum
        return checksums.checksum_of(self._digests_with(hashes)) == checksum

    def _hashes_after(self, changes: Iterable[TensorChange]) -> dict[str, int]:
        hashes = dict(self._hashes)
        for change in changes:
            increase = checksums.hash_increase(change, self._header[change.name]["shape"])
            hashes[change.name] = (hashes[change.name] + increase) % checksums.HASH_MODULUS
        return hashes

    def _format_1_checksum_after(self, changes: Iterable[TensorChange]) -> str:
        """Compute the checksum that format 1 has for the changed weights, which takes reading all of them."""
        changes_by_name = {change.name: change for change in changes}
        digests = []
        for digest in self.digests():
            bits = self.bits(digest.name)
            change = changes_by_name.get(digest.name)
            if change is not None:
                bits = np.array(bits)
                bits[change.indices] = change.new
            digests.append(digest._replace(hash=hash_arrays(bits)))
        return checksums.format_1_checksum_of(digests)

    def _digests_with(self, hashes: dict[str, int]) -> list[TensorDigest]:
        return [
            checksums.digest_of(name, entry["dtype"], entry["shape"], hashes[name])
            for name, entry in self._header.items()
        ]
