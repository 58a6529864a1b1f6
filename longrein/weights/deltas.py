"""A delta: the encoded changes that lead from one version to the next, and the file that holds them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from longrein.runtime.files import check_format
from longrein.weights.codec import CorruptWeights

DELTA_FORMAT = 2


class Delta(msgspec.Struct, frozen=True, kw_only=True):
    """The changes from the weights with the checksum `parent` to those with `checksum`, or one rank's part of them.

    As a file, it is safetensors with an array of bytes for each part, named `TENSOR#NUMBER`. In format 1, a tensor has
    only one part, under the tensor's own name.
    """

    parent: str
    checksum: str
    parts: dict[str, list[bytes]]
    """For each tensor that changed, what `codec.encode` gave for each of its shards that did."""

    @classmethod
    def join(cls, rank_deltas: Sequence[Self]) -> Self:
        """Put the ranks' parts of one delta together."""
        parts = defaultdict[str, list[bytes]](list)
        for delta in rank_deltas:
            for name, rank_parts in delta.parts.items():
                parts[name] += rank_parts
        return cls(parent=rank_deltas[0].parent, checksum=rank_deltas[0].checksum, parts=dict(parts))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a delta file of any format so far. If it is damaged, this raises `CorruptWeights` with the reason."""
        arrays = {}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                for key in file.keys():  # noqa: SIM118  # It is no dict.
                    if file.get_slice(key).get_dtype() != "U8":
                        raise CorruptWeights("it holds something other than bytes", path)
                    arrays[key] = file.get_tensor(key).tobytes()
        except safetensors.SafetensorError as error:
            raise CorruptWeights(str(error), path) from error
        stored_format = header.get("longrein_delta", "")
        if not stored_format.isdecimal():
            raise CorruptWeights("it does not give its format", path)
        if stored_format != "1":
            check_format(stored_format, str(DELTA_FORMAT), path)
        parts = defaultdict[str, list[bytes]](list)
        for key, part in arrays.items():
            parts[key if stored_format == "1" else key.rpartition("#")[0]].append(part)
        return cls(parent=header.get("parent", ""), checksum=header.get("checksum", ""), parts=dict(parts))

    def write(self, path: Path) -> None:
        """Write the delta as a file."""
        header = {"longrein_delta": str(DELTA_FORMAT), "parent": self.parent, "checksum": self.checksum}
        arrays = {
            f"{name}#{number}": np.frombuffer(part, np.uint8)
            for name, parts in self.parts.items()
            for number, part in enumerate(parts)
        }
        safetensors.numpy.save_file(arrays, path, header)
