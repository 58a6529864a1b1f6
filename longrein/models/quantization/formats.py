"""Telling how a model's weights are quantized. It needs no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from longrein.models.files import ModelFiles

QuantizationFormat = Literal["fp8", "int4"]

PACKED_SUFFIX = "_packed"
"""What follows a matrix's name in that of its INT4 codes. FP8 codes have the matrix's own name."""
_PLAIN_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}


def quantization_config(files: ModelFiles) -> dict[str, Any]:
    """Return the `quantization_config` of a model or of its language model. It is empty if there is none."""
    return files.read_json("config.json").get("quantization_config") or (
        files.text_config.get("quantization_config") or {}
    )


def format_of(files: ModelFiles) -> QuantizationFormat | None:
    """Return the format of a model's weights, or None if they are in neither of the two."""
    config = quantization_config(files)
    if config.get("quant_method") in ("fp8", "fbgemm_fp8") or config.get("format") == "float-quantized":
        return "fp8"
    if config.get("format") == "pack-quantized" and _is_plain_int4(config):
        return "int4"
    return None


def format_of_tensors(dtypes: Mapping[str, str]) -> QuantizationFormat | None:
    """Return the format of stored tensors, given each one's name and its dtype as safetensors spells it."""
    if any(name.endswith(PACKED_SUFFIX) for name in dtypes):
        return "int4"
    return "fp8" if any(dtype.startswith("F8") for dtype in dtypes.values()) else None


def fp8_block_shape(files: ModelFiles) -> list[int] | None:
    """Find the rows and columns that one FP8 scale covers, in transformers' config or in compressed-tensors'."""
    config = quantization_config(files)
    shapes = [config.get("weight_block_size")]
    shapes += [group["weights"].get("block_structure") for group in config.get("config_groups", {}).values()]
    return next(filter(None, shapes), None)


def _is_plain_int4(config: dict[str, Any]) -> bool:
    """Return whether each run of a row's weights has one scale and no zero point, as in Kimi K2.5."""
    groups = [group["weights"] for group in config.get("config_groups", {}).values()]
    return bool(groups) and all(_PLAIN_INT4.items() <= group.items() and not group.get("actorder") for group in groups)
