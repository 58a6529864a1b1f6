"""A patch: the places and new values of the elements that one version changed, uncompressed, for an engine to apply.

Its format is vLLM's "sparse_disk/1", which SGLang's loader and the built-in engine read too. It is a safetensors file.
For each dtype, the tensors "G.indices" and "G.values" hold the changes of all tensors of that dtype, one after another.
The metadata lists each changed tensor with its shape, its group G and its count of changes.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from longrein.weights.checksums import TensorDigest
from longrein.weights.codec import TensorChange
from longrein.weights.local_checkpoint import header_bytes

_FORMAT = "sparse_disk/1"


def write_patch(file: BinaryIO, changes: Iterable[TensorChange], tensors: Sequence[TensorDigest]) -> None:
    """Write the changes to some of `tensors` as a patch."""
    by_name = {tensor.name: tensor for tensor in tensors}
    groups = defaultdict[str, list[TensorChange]](list)
    for change in changes:
        groups[by_name[change.name].dtype].append(change)
    has_huge_tensor = any(math.prod(tensor.shape) > 2**31 for tensor in tensors)
    index_dtype = np.dtype("<i8" if has_huge_tensor else "<i4")

    entries = []
    arrays: list[tuple[str, str, list[Any]]] = []
    for group, (dtype, members) in enumerate(groups.items()):
        for change in members:
            shape = by_name[change.name].shape
            entries.append({"name": change.name, "shape": shape, "group": group, "count": len(change.indices)})
        indices = [change.indices.astype(index_dtype) for change in members]
        arrays.append((f"{group}.indices", f"I{8 * index_dtype.itemsize}", indices))
        arrays.append((f"{group}.values", dtype, [change.new for change in members]))
    arrays.sort(key=lambda array: -array[2][0].itemsize)  # With the widest first, every one is aligned.

    header: dict[str, object] = {"__metadata__": {"format": _FORMAT, "patches": json.dumps(entries)}}
    start = 0
    for name, dtype, parts in arrays:
        end = start + sum(part.nbytes for part in parts)
        header[name] = {"dtype": dtype, "shape": [sum(map(len, parts))], "data_offsets": [start, end]}
        start = end
    file.write(header_bytes(header))
    for _, _, parts in arrays:
        file.writelines(part.data for part in parts)
    file.flush()
