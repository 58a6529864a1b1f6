"""Writing patches straight into the built-in engine's parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from longrein.engines.sglang_path.longrein_patch import SparseValues, map_file, read_patches, scatter
from longrein.models.files import ModelFiles
from longrein.models.quantization.checkpoint import QuantizedCheckpoint
from longrein.models.quantization.formats import format_of
from longrein.types.errors import LongreinError
from longrein.weights.folders import WEIGHTS_FILE

_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class PatchTargets:
    """For each tensor of a model's file, the view of the model's parameters in which its values lie.

    The views hold only while the parameters stay where they are. A file's tensor that the model does not use, such as
    a vision tower's, has none, and its changes are passed over. New FP8 or INT4 codes are written as their values.
    """

    def __init__(self, model: Any, folder: Path, draft_views: Mapping[str, Tensor]) -> None:
        """Find the views, and refuse a model that holds a parameter in another form than the folder's file.

        `draft_views` are those of a draft head, which is no part of the model.
        """
        stored, _ = map_file(folder / WEIGHTS_FILE)
        self._files = ModelFiles(folder)
        self._is_quantized = format_of(self._files) is not None
        if self._is_quantized:
            checkpoint = QuantizedCheckpoint(self._files)
            for name in filter(checkpoint.is_quantized, checkpoint.file_names):
                stored[name] = torch.empty(checkpoint.quantizer(name).shape, dtype=torch.bfloat16, device="meta")
        views = file_views(model)
        self._views = {name: view for name, view in views.items() if name in stored}
        covered = {view.data_ptr() for view in self._views.values()}  # A tied head needs no name of its own.
        for name, view in views.items():
            if view.data_ptr() not in covered:
                raise LongreinError(f"The model's file has no tensor {name}.")
        self._views.update(draft_views)
        for name, view in self._views.items():
            is_packed = view.is_floating_point() and stored[name].dtype not in _PLAIN_DTYPES
            if is_packed or stored[name].shape != view.shape:
                raise LongreinError(f"The model's file holds {name} in a packed form.")

    def apply(self, patches: Iterable[Path]) -> None:
        """Write patches into the model, oldest first."""
        changes_by_name = read_patches(patches)
        if self._is_quantized:
            changes_by_name = _decoded(changes_by_name, QuantizedCheckpoint(self._files))
        for name, changes in changes_by_name.items():
            if name in self._views:
                for change in changes:
                    scatter(self._views[name], change)


def _decoded(
    changes_by_name: dict[str, list[SparseValues]], checkpoint: QuantizedCheckpoint
) -> dict[str, list[SparseValues]]:
    """Turn the changes of a quantized file's tensors into those of the weights that they stand for."""
    if changes_by_name.keys() & set(checkpoint.constants):
        raise LongreinError("The patch changes a scale, and with it weights that it does not list.")
    decoded = defaultdict(list)
    for stored_name, changes in changes_by_name.items():
        for change in changes:
            name, indices, values = checkpoint.decode_patch(stored_name, change.indices.long(), change.values)
            decoded[name].append(SparseValues(indices=indices, values=values))
    return decoded


def file_views(model: Any) -> dict[str, Tensor]:
    """Return views of all the model's parameters, under the names and in the shapes that its file has."""
    state = model.state_dict()
    storages = {tensor.untyped_storage().data_ptr() for tensor in state.values()}
    with _KeepViews():
        views: dict[str, Tensor] = revert_weight_conversion(model, state)
    for name, view in views.items():
        if view.untyped_storage().data_ptr() not in storages:
            raise LongreinError(f"transformers rearranges {name} as it loads it.")
    return views


class _KeepViews(TorchFunctionMode):
    """A mode in which `contiguous` copies nothing, so that a tensor that is split or transposed stays a view."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        return func(*args, **(kwargs or {}))
