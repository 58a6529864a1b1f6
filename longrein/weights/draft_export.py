"""Giving an exported model the draft head of its base, which transformers drops as it loads a model."""

import json
from functools import partial
from pathlib import Path

import numpy as np

from longrein.models.draft_layouts import draft_layout
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import format_of
from longrein.weights.codec import Bits
from longrein.weights.folders import WEIGHTS_FILE
from longrein.weights.local_checkpoint import NamedTensor, bits_dtype, read_header, write_snapshot
from longrein.weights.quantize import as_served

_INDEX_FILE = "model.safetensors.index.json"


def add_draft_head(exported: ModelFiles, base: ModelFiles) -> None:
    """Copy the base model's draft head into an export that lacks it, as one more file of a sharded checkpoint."""
    base = as_served(base, format_of(exported))
    layout = draft_layout(base)
    head = {name: tensor for name, tensor in _tensors_of(base).items() if name in layout.shapes}
    trained = _tensors_of(exported)
    for original, copy in layout.copies.items():  # An engine may put the copy in the original's place.
        tensor = trained[original]
        head[copy] = NamedTensor(name=copy, dtype=tensor.dtype, shape=tensor.shape, source=tensor.source)
    write_snapshot(exported.folder / "model-draft.safetensors", head.values())
    _write_index(exported.folder)


def _tensors_of(files: ModelFiles) -> dict[str, NamedTensor]:
    """Return the tensors of a model's files, of which none is read until it is used."""
    tensors = {}
    for path in files.weight_files():
        header, data_start = read_header(path)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            read = partial(_read_bits, path, entry["dtype"], data_start + start, end - start)
            tensors[name] = NamedTensor(name=name, dtype=entry["dtype"], shape=tuple(entry["shape"]), source=read)
    return tensors


def _read_bits(path: Path, dtype: str, offset: int, size: int) -> Bits:
    return np.memmap(path, np.uint8, "r", offset, size).view(bits_dtype(dtype))


def _write_index(folder: Path) -> None:
    whole = folder / WEIGHTS_FILE
    if whole.exists():  # transformers would read a file of this name, and no other.
        whole.rename(folder / "model-policy.safetensors")
    paths = sorted(folder.glob("*.safetensors"))
    weight_map = {name: path.name for path in paths for name in read_header(path)[0]}
    index = {"metadata": {"total_size": sum(path.stat().st_size for path in paths)}, "weight_map": weight_map}
    (folder / _INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
