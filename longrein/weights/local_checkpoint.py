"""A policy's weights as one safetensors file that deltas patch in place. It needs no torch."""

import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from longrein.runtime.files import check_format
from longrein.types.turns import hash_arrays
from longrein.weights import codec
from longrein.weights.codec import Bits, CorruptWeights

DELTA_FORMAT = 1
_WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I64": 8, "I32": 4, "I8": 1, "U8": 1, "BOOL": 1}
Row = tuple[str, str, list[int], str]
"""A tensor's name, dtype, shape and hash."""


@dataclass(frozen=True)
class NamedTensor:
    name: str
    dtype: str
    """As safetensors spells it: "BF16"."""
    shape: tuple[int, ...]
    source: Bits | Callable[[], Bits]
    """Its bits, or how to fetch them from a GPU. Only the rank that encodes it does."""

    @functools.cached_property
    def bits(self) -> Bits:
        return self.source() if callable(self.source) else self.source


def write_snapshot(path: Path, tensors: Iterable[NamedTensor]) -> None:
    """Writes a safetensors file, holding one tensor in memory at a time."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    with tempfile.TemporaryFile(dir=path.parent) as data, path.open("wb") as file:
        for tensor in tensors:
            offsets = [data.tell(), data.tell() + tensor.bits.nbytes]
            header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
            data.write(tensor.bits.data)
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        data.seek(0)
        shutil.copyfileobj(data, file)


def write_delta(path: Path, parent: str, checksum: str, changes: dict[str, bytes]) -> None:
    header = {"longrein_delta": str(DELTA_FORMAT), "parent": parent, "checksum": checksum}
    safetensors.numpy.save_file({name: np.frombuffer(delta, np.uint8) for name, delta in changes.items()}, path, header)


def checksum_of(rows: Iterable[Row]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(rows)).encode())


class LocalCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safetensors.safe_open(path, "numpy"):
                pass  # The library checks the layout. It does not tell offsets, so we read those ourselves.
        except safetensors.SafetensorError as error:
            raise CorruptWeights(f"{path} is not a whole snapshot: {error}") from error
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            self._layout = json.loads(file.read(size))
        self._layout.pop("__metadata__", None)
        self._data_start = 8 + size
        self._hashes = {name: hash_arrays(self.bits(name)) for name in self._layout}

    @property
    def checksum(self) -> str:
        return checksum_of(self.rows())

    def rows(self, hashes: dict[str, str] | None = None) -> list[Row]:
        hashes = hashes or self._hashes
        return [(name, self._layout[name]["dtype"], self._layout[name]["shape"], hashes[name]) for name in hashes]

    def advance(self, tensors: Iterable[NamedTensor]) -> dict[str, bytes]:
        """Becomes these tensors, and gives the changes that take another replica the same way."""
        changes, seen = {}, set()
        for tensor in tensors:
            seen.add(tensor.name)
            old = self.bits(tensor.name)
            if delta := codec.encode(old, tensor.bits):
                changes[tensor.name] = delta
                old[:] = tensor.bits
                self._hashes[tensor.name] = hash_arrays(tensor.bits)
        if missing := self._layout.keys() - seen:
            raise CorruptWeights(f"The exported weights lack {min(missing)}.")
        return changes

    def apply(self, delta_path: Path, checksum: str) -> None:
        """Applies a delta whole, or raises and changes nothing. `checksum` is what it must lead to."""
        try:
            with safetensors.safe_open(delta_path, "numpy") as file:
                header = file.metadata() or {}
                if any(file.get_slice(name).get_dtype() != "U8" for name in file.keys()):  # noqa: SIM118
                    raise CorruptWeights("it holds something other than bytes")
                changes = {name: file.get_tensor(name).tobytes() for name in file.keys()}  # noqa: SIM118
            if not header.get("longrein_delta", "").isdecimal():
                raise CorruptWeights("it does not give its format")
            check_format(header["longrein_delta"], str(DELTA_FORMAT), delta_path)
            if header.get("parent") != self.checksum:
                raise CorruptWeights("it was made for other weights than these")
            hashes = self._hashes | {name: self._hash_after(name, delta) for name, delta in changes.items()}
            if checksum_of(self.rows(hashes)) != checksum:
                raise CorruptWeights("the result has the wrong checksum")
        except (safetensors.SafetensorError, CorruptWeights) as error:
            raise CorruptWeights(f"The delta {delta_path} is damaged: {error}.", delta_path) from error
        for name, delta in changes.items():
            bits = self.bits(name)
            changed, values = codec.decode(bits, delta)
            bits[changed] = values
        self._hashes = hashes

    def _hash_after(self, name: str, delta: bytes) -> str:
        bits = np.array(self.bits(name))
        changed, values = codec.decode(bits, delta)
        bits[changed] = values
        return hash_arrays(bits)

    def bits(self, name: str) -> Bits:
        """Maps one tensor. It is unmapped when dropped, so memory follows the largest tensor."""
        if name not in self._layout:
            raise CorruptWeights(f"the model has no tensor {name}")
        start, end = self._layout[name]["data_offsets"]
        width = _WIDTHS[self._layout[name]["dtype"]]
        return np.memmap(self.path, f"<u{width}", "r+", self._data_start + start, (end - start) // width)
