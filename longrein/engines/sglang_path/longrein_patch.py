"""SGLang's `--custom-weight-loader` for patches. The built-in engine reads and applies them with the same functions.

The model's own `load_weights` is given every tensor of the new version, mapped from the sidecar's copy. It renames,
fuses and slices them for its rank as in any reload, which reads no data. Only its last step is changed: a copy into a
parameter writes just the elements that the patches list. Whatever a model does in another way, such as joining two
tensors first, it does with the real values, so that tensor is merely loaded whole.
"""

import bisect
import json
import logging
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_INTEGERS_BY_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HEADER_SIZE_BYTES = 8

_log = logging.getLogger(__name__)


class SparseValues(NamedTuple):
    """New values for some elements of a tensor, with their flat indices. In a patch, those are in rising order."""

    indices: Tensor
    values: Tensor


def load(model: Any, named_tensors: Sequence[tuple[str, Tensor]]) -> None:
    """Patch one rank's model, or its draft model. SGLang passes on only named tensors, so one name is the request."""
    request = json.loads(named_tensors[0][0])
    tensors, _ = map_file(Path(request["weights"]))
    for tensor in tensors.values():
        # Some models load in threads, which a torch mode does not reach, but not the tensors that are marked so.
        tensor._sglang_runai_streamer_tensor = True  # type: ignore[attr-defined]
    patches = [Path(path) for path in request["patches"]]
    with torch.no_grad():
        if all(path.exists() for path in patches):
            with _CopyOnlyChanges(model, tensors, read_patches(patches)):
                model.load_weights(tensors.items())
        else:
            _log.warning("This node was sent a snapshot in place of a delta, so it loads the weights whole.")
            model.load_weights(tensors.items())


def map_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file. No data is read until it is used."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        header = json.loads(file.read(header_size))
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # A loader may write to what it is given.
    metadata = header.pop("__metadata__", {})
    tensors = {}
    for name, entry in header.items():
        dtype = _DTYPES[entry["dtype"]]
        start, end = entry["data_offsets"]
        if start == end:
            tensors[name] = torch.empty(entry["shape"], dtype=dtype, device="cpu")
            continue
        offset = _HEADER_SIZE_BYTES + header_size + start
        flat = torch.frombuffer(data, dtype=dtype, count=(end - start) // dtype.itemsize, offset=offset)
        tensors[name] = flat.view(entry["shape"])
    return tensors, metadata


def read_patches(paths: Iterable[Path]) -> dict[str, list[SparseValues]]:
    """Read patches, oldest first. Returns each tensor's changes in the order in which they must be written."""
    changes = defaultdict(list)
    for path in paths:
        arrays, metadata = map_file(path)
        starts = defaultdict[int, int](int)
        for entry in json.loads(metadata["patches"]):
            group = entry["group"]
            span = slice(starts[group], starts[group] + entry["count"])
            starts[group] = span.stop
            change = SparseValues(indices=arrays[f"{group}.indices"][span], values=arrays[f"{group}.values"][span])
            changes[entry["name"]].append(change)
    return dict(changes)


def scatter(target: Tensor, change: SparseValues) -> None:
    """Write values into a tensor of any strides, at indices that count its elements in row-major order."""
    integers = _INTEGERS_BY_WIDTH[target.element_size()]  # torch cannot scatter 8-bit floats.
    values = change.values.to(target.device, target.dtype).view(integers)
    indices = change.indices.to(target.device, torch.int64)
    if target.is_contiguous():
        target.view(integers).view(-1).scatter_(0, indices, values)  # It is a fifth faster than `put_`.
    else:
        target.view(integers).put_(indices, values)


class _CopyOnlyChanges(TorchFunctionMode):
    """A mode in which a copy from a view of a file's tensor into a model's parameter writes only what has changed."""

    def __init__(self, model: Any, tensors: dict[str, Tensor], changes: dict[str, list[SparseValues]]) -> None:
        super().__init__()
        self._parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        # A vector costs nothing to copy whole, and a loader may go on to transform one where it lies.
        self._matrices = {tensor.data_ptr(): (name, tensor) for name, tensor in tensors.items() if tensor.dim() > 1}
        self._changes = changes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and self._copy_changes(args[0], args[1]):
            return args[0]
        return func(*args, **(kwargs or {}))

    def _copy_changes(self, target: Tensor, source: Any) -> bool:
        """Write the changes that lie in `source` to `target`. Returns False if it must be copied whole."""
        if not isinstance(source, Tensor) or source.shape != target.shape or not source.numel():
            return False
        matrix = self._matrices.get(source.untyped_storage().data_ptr())
        if matrix is None or target.untyped_storage().data_ptr() not in self._parameters:
            return False
        name, whole = matrix
        if source.dtype != whole.dtype or not _has_nested_strides(source):
            return False
        for change in self._changes.get(name, ()):
            scatter(target, _part_in_view(change, source, target.device))
        return True


def _dimensions_by_stride(view: Tensor) -> list[int]:
    """List the dimensions that are longer than 1, from the largest stride to the smallest."""
    return sorted((dim for dim in range(view.dim()) if view.size(dim) > 1), key=view.stride, reverse=True)


def _has_nested_strides(view: Tensor) -> bool:
    """Say whether each stride passes all that the smaller ones reach, as it does after any slicing or transposing."""
    reach = 0
    for dim in reversed(_dimensions_by_stride(view)):
        if view.stride(dim) <= reach:
            return False
        reach += view.stride(dim) * (view.size(dim) - 1)
    return True


def _part_in_view(change: SparseValues, view: Tensor, device: torch.device) -> SparseValues:
    """Select the changes of a whole tensor that a view of it covers, and number them as elements of the view."""
    first = int(view.storage_offset())
    last = first + sum(stride * (size - 1) for size, stride in zip(view.shape, view.stride(), strict=True))
    all_indices = change.indices.numpy()
    span = slice(bisect.bisect_left(all_indices, first), bisect.bisect_right(all_indices, last))
    offsets = change.indices[span].to(device) - first
    values = change.values[span].to(device)
    if view.is_contiguous():
        return SparseValues(indices=offsets, values=values)

    indices = torch.zeros_like(offsets)
    inside = torch.ones_like(offsets, dtype=torch.bool)
    for dim in _dimensions_by_stride(view):
        position = offsets // view.stride(dim)
        offsets = offsets - position * view.stride(dim)
        inside &= position < view.size(dim)
        indices += position * view.shape[dim + 1 :].numel()
    inside &= offsets == 0
    return SparseValues(indices=indices[inside], values=values[inside])
