"""Quantized checkpoints as bf16, which is what a trainer loads, and what engines start from in a bf16 run.

transformers can dequantize as it loads, but then the whole bf16 model is in memory, and what its class does not load,
such as a draft head, is lost. This converts the files one at a time, and keeps every tensor.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import format_of, quantization_config
from longrein.runtime.extras import require_torch
from longrein.types.errors import LongreinError
from longrein.weights.converted import converted_copy, write_shards, write_small_files
from longrein.weights.export import with_bf16_dtype

if TYPE_CHECKING:
    from torch import Tensor

    from longrein.models.quantization.checkpoint import QuantizedCheckpoint


def dequantized(files: ModelFiles) -> ModelFiles:
    """Return the model itself if it is not quantized, or else a bf16 copy that is made once and cached."""
    if not needs_dequantizing(files):
        return files
    require_torch("Converting a quantised model")
    return converted_copy(files, "bf16", _write_bf16)


def needs_dequantizing(files: ModelFiles) -> bool:
    """Return whether the model is quantized. One that cannot be converted is refused."""
    config = quantization_config(files)
    method = config.get("quant_method")
    if config and method != "mxfp4" and format_of(files) is None:
        raise LongreinError(
            f"{files.folder} is quantised with {method}, and only FP8, MXFP4 and compressed-tensors' symmetric INT4 "
            "can be converted for training. Use the model's bf16 checkpoint."
        )
    return bool(config)


def _write_bf16(files: ModelFiles, folder: Path) -> None:
    from longrein.models.quantization.checkpoint import QuantizedCheckpoint

    config = files.read_json("config.json")
    config.pop("quantization_config", None)
    (config.get("text_config") or {}).pop("quantization_config", None)
    write_small_files(files, with_bf16_dtype(config), folder)
    checkpoint = QuantizedCheckpoint(files)
    write_shards(checkpoint.file_names, lambda name: _read_tensor(checkpoint, name), folder)


def _read_tensor(checkpoint: "QuantizedCheckpoint", name: str) -> dict[str, "Tensor"]:
    """Read a tensor, and apply its scales if it is MXFP4, INT4 or FP8."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith("_blocks"):
        return {name: checkpoint.weight(name)}
    matrix = name.removesuffix("_blocks")
    return {matrix: convert_moe_packed_tensors(checkpoint.stored(name), checkpoint.stored(f"{matrix}_scales"))}
