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

from longrein.models import kimi
from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.files import atomically, cache_folder
from longrein.types.errors import LongreinError
from longrein.weights.export import Bf16Export

if TYPE_CHECKING:
    from torch import Tensor

_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_SCALE_NAME = re.compile(r"(_scale_inv|_proj_scales|\.(weight|input|activation|k|v)_scale|\.weight_shape)$")
_PACKED_SUFFIX = re.compile(r"_(blocks|packed)$")
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}


def dequantized(files: ModelFiles) -> ModelFiles:
    """Return the model itself if it is not quantized, or else a bf16 copy that is made once and cached."""
    scheme = convertible_scheme(files)
    if scheme is None:
        return files
    method = scheme.get("quant_method")
    require_torch("Converting a quantised model")
    folder = _cache_for(files.folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            structlog.get_logger().info(f"Converting {files.folder} from {method} to bf16, in {folder}.")
            with atomically(folder) as draft:
                _write_small_files(files, draft)
                _convert(sorted(files.folder.glob("*.safetensors")), draft, _block_shape(scheme))
    return ModelFiles(folder)


def convertible_scheme(files: ModelFiles) -> dict[str, Any] | None:
    """Return the model's `quantization_config`, if it has one. One that cannot be converted is refused."""
    config = files.read_json("config.json")
    scheme: dict[str, Any] | None = config.get("quantization_config") or files.text_config.get("quantization_config")
    if not scheme:
        return None
    method = scheme.get("quant_method")
    is_float = method in ("fp8", "fbgemm_fp8", "mxfp4") or scheme.get("format") == "float-quantized"
    if not is_float and not _is_plain_int4(scheme):
        raise LongreinError(
            f"{files.folder} is quantised with {method}, and only FP8, MXFP4 and compressed-tensors' symmetric INT4 "
            "can be converted for training. Use the model's bf16 checkpoint."
        )
    return scheme


def _is_plain_int4(scheme: dict[str, Any]) -> bool:
    """Return whether each run of a row's weights has one scale and no zero point, as in Kimi K2.5."""
    groups = [group["weights"] for group in scheme.get("config_groups", {}).values()]
    is_packed = scheme.get("format") == "pack-quantized" and bool(groups)
    return is_packed and all(_INT4.items() <= group.items() and not group.get("actorder") for group in groups)


def _write_small_files(files: ModelFiles, folder: Path) -> None:
    """Write the copy's config and tokenizer, in forms that engines read without remote code."""
    files.copy_without_weights(folder)
    config = kimi.with_standard_model_type(files.read_json("config.json"))
    config.pop("quantization_config", None)
    (config.get("text_config") or {}).pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(Bf16Export().model_config(config), indent=2))
    if kimi.has_tiktoken_vocabulary(files):
        kimi.write_standard_tokenizer(files, folder)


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
                    tensors[_PACKED_SUFFIX.sub("", name)] = _read_tensor(name, reader_of, block_shape, path)
            safetensors.torch.save_file(tensors, folder / path.name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, path.name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _read_tensor(name: str, reader_of: dict[str, Any], block_shape: list[int] | None, shard: Path) -> "Tensor":
    """Read a tensor, and apply its scales if it is MXFP4, INT4 or FP8."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def read(name: str) -> "Tensor":
        tensor: Tensor = reader_of[name].get_tensor(name)
        return tensor

    tensor = read(name)
    if name.endswith("_blocks"):
        return convert_moe_packed_tensors(tensor, read(name.removesuffix("_blocks") + "_scales"))
    if name.endswith("_packed"):
        return _from_int4(tensor, read(name.removesuffix("_packed") + "_scale"))
    if not str(tensor.dtype).startswith("torch.float8"):
        return tensor
    for suffix in _FP8_SCALE_SUFFIXES:
        if name + suffix in reader_of:
            return _scaled(tensor, read(name + suffix), block_shape)
    raise LongreinError(f"{shard} has the FP8 tensor {name} and no scale for it.")


def _from_int4(packed: "Tensor", scale: "Tensor") -> "Tensor":
    """Unpack a matrix whose int32s hold eight weights each, lowest bits first and offset by 8, and scale its runs."""
    import torch

    octets = packed.view(torch.uint8)
    levels = torch.stack([octets & 15, octets >> 4], dim=-1).float() - 8
    return (levels.view(*scale.shape, -1) * scale.float()[..., None]).flatten(-2).bfloat16()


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
