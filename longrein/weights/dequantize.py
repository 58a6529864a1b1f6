"""Quantized checkpoints as bf16, which is what the trainer publishes and so what an engine must start from.

transformers can dequantize as it loads, but then the whole bf16 model is in memory, and what its class does not load,
such as a draft head, is lost. This converts the files one at a time, and keeps every tensor.
"""

import hashlib
import json
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from filelock import FileLock

from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.files import atomically, cache_folder
from longrein.types.errors import LongreinError
from longrein.weights.export import Bf16Export

if TYPE_CHECKING:
    from torch import Tensor

_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_SCALE_NAME = re.compile(r"(_scale_inv|_proj_scales|\.(weight|input|activation|k|v)_scale)$")


def dequantized(files: ModelFiles) -> ModelFiles:
    """Return the model itself if it is not quantized, or else a bf16 copy that is made once and cached."""
    config = files.read_json("config.json")
    scheme = config.pop("quantization_config", None)
    if not scheme:
        return files
    method = scheme.get("quant_method")
    if method not in ("fp8", "fbgemm_fp8", "mxfp4") and scheme.get("format") != "float-quantized":
        raise LongreinError(
            f"{files.folder} is quantised with {method}, and only FP8 and MXFP4 can be converted for training. "
            "Use the model's bf16 checkpoint."
        )
    require_torch("Converting a quantised model")
    folder = _cache_for(files.folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            structlog.get_logger().info(f"Converting {files.folder} from {method} to bf16, in {folder}.")
            with atomically(folder) as draft:
                files.copy_without_weights(draft)
                (draft / "config.json").write_text(json.dumps(Bf16Export().model_config(config), indent=2))
                _convert(sorted(files.folder.glob("*.safetensors")), draft, _block_shape(scheme))
    return ModelFiles(folder)


def _cache_for(model: Path) -> Path:
    """Name the converted copy after the model's files, so that a change to any of them makes a new one."""
    identity = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in model.glob("*.*"))
    return cache_folder() / "bf16" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _block_shape(scheme: dict[str, Any]) -> list[int] | None:
    """Find the rows and columns that one FP8 scale covers, in transformers' config or in compressed-tensors'."""
    shapes = [scheme.get("weight_block_size")]
    shapes += [group["weights"].get("block_structure") for group in scheme.get("config_groups", {}).values()]
    return next(filter(None, shapes), None)


def _convert(shards: list[Path], folder: Path, block_shape: list[int] | None) -> None:
    """Write each shard as bf16. Only one is in memory at a time, though a tensor's scales may be in another."""
    import safetensors.torch

    weight_map: dict[str, str] = {}
    with ExitStack() as stack:
        readers: dict[Path, Any] = {path: stack.enter_context(safetensors.safe_open(path, "pt")) for path in shards}
        names = {path: reader.keys() for path, reader in readers.items()}
        reader_of = {name: readers[path] for path in shards for name in names[path]}
        for path in shards:
            tensors = {}
            for name in names[path]:
                if not _SCALE_NAME.search(name):
                    tensors[name.removesuffix("_blocks")] = _read_tensor(name, reader_of, block_shape, path)
            safetensors.torch.save_file(tensors, folder / path.name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, path.name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _read_tensor(name: str, reader_of: dict[str, Any], block_shape: list[int] | None, shard: Path) -> "Tensor":
    """Read a tensor, and apply its scales if it is MXFP4 or FP8."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def read(name: str) -> "Tensor":
        tensor: Tensor = reader_of[name].get_tensor(name)
        return tensor

    tensor = read(name)
    if name.endswith("_blocks"):
        return convert_moe_packed_tensors(tensor, read(name.removesuffix("_blocks") + "_scales"))
    if not str(tensor.dtype).startswith("torch.float8"):
        return tensor
    for suffix in _FP8_SCALE_SUFFIXES:
        if name + suffix in reader_of:
            return _scaled(tensor, read(name + suffix), block_shape)
    raise LongreinError(f"{shard} has the FP8 tensor {name} and no scale for it.")


def _scaled(weight: "Tensor", scale: "Tensor", block_shape: list[int] | None) -> "Tensor":
    """Multiply an FP8 matrix by its scales. One scale is for the whole matrix, for a row, or for a block."""
    scale = scale.float()
    if scale.dim() < 2:
        scale = scale.reshape(-1, 1)
    for dim in (-2, -1):
        size = weight.shape[dim]
        if 1 < scale.shape[dim] < size:
            block_size = block_shape[dim] if block_shape else size // scale.shape[dim]
            if math.ceil(size / block_size) != scale.shape[dim]:
                raise LongreinError("This model's FP8 scales do not fit its config's blocks. Use its bf16 checkpoint.")
            scale = scale.repeat_interleave(block_size, dim).narrow(dim, 0, size)
    return (weight.float() * scale).bfloat16()
