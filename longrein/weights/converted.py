"""Copies of a model in another precision, each of which is made once and kept in the cache."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from filelock import FileLock

from longrein.models import kimi
from longrein.models.files import ModelFiles
from longrein.runtime.files import atomically, cache_folder

if TYPE_CHECKING:
    from torch import Tensor


def converted_copy(files: ModelFiles, precision: str, write: Callable[[ModelFiles, Path], None]) -> ModelFiles:
    """Return the cached copy of a model in a precision. If there is none, `write` fills a new folder with it."""
    # It is named after the model's files, so that a change to any of them makes a new one.
    identity = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files.folder.glob("*.*"))
    folder = cache_folder() / precision / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            structlog.get_logger().info(f"Making a copy of {files.folder} in {precision}, in {folder}.")
            with atomically(folder) as draft:
                write(files, draft)
    return ModelFiles(folder)


def write_small_files(files: ModelFiles, config: dict[str, Any], folder: Path) -> None:
    """Write a copy's config and tokenizer, in forms that engines read without remote code."""
    files.copy_without_weights(folder)
    (folder / "config.json").write_text(json.dumps(kimi.with_standard_model_type(config), indent=2))
    if kimi.has_tiktoken_vocabulary(files):
        kimi.write_standard_tokenizer(files, folder)


def write_shards(file_names: Mapping[str, str], convert: Callable[[str], dict[str, "Tensor"]], folder: Path) -> None:
    """Write what `convert` makes of each named tensor into the file of that tensor. One file is in memory at a time."""
    import safetensors.torch

    names_by_file = defaultdict(list)
    for name, file_name in file_names.items():
        names_by_file[file_name].append(name)
    weight_map: dict[str, str] = {}
    for file_name, names in names_by_file.items():
        tensors: dict[str, Tensor] = {}
        for name in names:
            tensors |= convert(name)
        safetensors.torch.save_file(tensors, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file_name)
    if set(names_by_file) != {"model.safetensors"}:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
