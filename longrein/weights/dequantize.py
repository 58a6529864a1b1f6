"""Quantised checkpoints as bf16, which is what the trainer publishes and so what an engine must start from."""

import hashlib
import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import structlog
from filelock import FileLock

from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.files import atomically, cache_folder
from longrein.types.errors import LongreinError

_FP8_SCALES = ("_scale_inv", "_scale")
_SCALE = re.compile(r"(_scale_inv|_proj_scales|\.(weight|input|activation|k|v)_scale)$")


def dequantized(files: ModelFiles) -> ModelFiles:
    """The model itself, or else a converted copy that is made once and cached."""
    config = files.read_json("config.json")
    if not (scheme := config.pop("quantization_config", None)):
        return files
    method = scheme.get("quant_method")
    if method not in ("fp8", "fbgemm_fp8", "mxfp4") and scheme.get("format") != "float-quantized":
        raise LongreinError(
            f"{files.folder} is quantised with {method}, and only FP8 and MXFP4 can be converted for training. "
            "Use the model's bf16 checkpoint."
        )
    require_torch("Converting a quantised model")
    shards = sorted(files.folder.glob("*.safetensors"))
    identity = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files.folder.glob("*.*")]
    folder = cache_folder() / "bf16" / hashlib.sha256(repr(sorted(identity)).encode()).hexdigest()[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            structlog.get_logger().info(f"Converting {files.folder} from {method} to bf16, in {folder}.")
            with atomically(folder) as draft:
                files.copy_without_weights(draft)
                config.pop("torch_dtype", None)
                (draft / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}, indent=2))
                groups = scheme.get("config_groups", {}).values()
                blocks = [scheme.get("weight_block_size"), *(each["weights"].get("block_structure") for each in groups)]
                _convert(shards, draft, next(filter(None, blocks), None))
    return ModelFiles(folder)


def _convert(shards: list[Path], folder: Path, block: list[int] | None) -> None:
    """Holds one shard in memory at a time. A tensor's scales may be in another."""
    import safetensors.torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    with ExitStack() as stack:
        readers: dict[Path, Any] = {path: stack.enter_context(safetensors.safe_open(path, "pt")) for path in shards}
        homes = {name: reader for reader in readers.values() for name in reader.keys()}  # noqa: SIM118
        index: dict[str, str] = {}
        for path, reader in readers.items():
            tensors = {}
            for name in reader.keys():  # noqa: SIM118
                tensor, stem = reader.get_tensor(name), name.removesuffix("_blocks")
                if stem != name:
                    scales = homes[f"{stem}_scales"].get_tensor(f"{stem}_scales")
                    tensors[stem] = convert_moe_packed_tensors(tensor, scales)
                elif str(tensor.dtype).startswith("torch.float8"):
                    if not (scale := next((name + end for end in _FP8_SCALES if name + end in homes), None)):
                        raise LongreinError(f"{path} has the FP8 tensor {name} and no scale for it.")
                    tensors[name] = _scaled(tensor, homes[scale].get_tensor(scale), block)
                elif not _SCALE.search(name):
                    tensors[name] = tensor
            safetensors.torch.save_file(tensors, folder / path.name, {"format": "pt"})
            index |= dict.fromkeys(tensors, path.name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _scaled(weight: Any, scale: Any, block: list[int] | None) -> Any:
    """One scale is for the whole matrix, for a row, or for a block."""
    scale = scale.float().reshape(-1, 1) if scale.dim() < 2 else scale.float()
    for dim in (-2, -1):
        if 1 < scale.shape[dim] < weight.shape[dim]:
            reach = block[dim] if block else weight.shape[dim] // scale.shape[dim]
            if -(-weight.shape[dim] // reach) != scale.shape[dim]:
                raise LongreinError("This model's FP8 scales do not fit its config's blocks. Use its bf16 checkpoint.")
            scale = scale.repeat_interleave(reach, dim).narrow(dim, 0, weight.shape[dim])
    return (weight.float() * scale).bfloat16()
