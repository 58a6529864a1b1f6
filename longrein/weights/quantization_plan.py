"""Which matrices of a model are quantized, how its config says so, and what does not fit. It needs no torch."""

import math
import re
from dataclasses import dataclass
from typing import Any

from longrein.models.files import UNTRAINED_PARTS, ModelFiles
from longrein.models.quantization.formats import PACKED_SUFFIX, QuantizationFormat, format_of, quantization_config
from longrein.types.errors import LongreinError
from longrein.weights.local_checkpoint import read_header

_INT4_GROUP = 32
_FP8_BLOCK = 128
_SMALLEST_FP8_BLOCK = 32
_PROJECTION = re.compile(
    r"layers\.\d+\..*\.((q|k|v|o|qkv|q_b|kv_b|out|gate|up|down|gate_up)_proj|in_proj_(qkv|z|qkvz)|w[123])\.weight$"
)
_ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.")
_BEFORE_THE_MODULE = re.compile(r"^(.*layers\.\d+\.|(model\.|language_model\.)*)")
_FIX = "Remove trainer.quantization"


@dataclass(frozen=True, kw_only=True)
class QuantizationPlan:
    """How a model that is not quantized is to be."""

    matrices: frozenset[str]
    """The names of the tensors to quantize."""
    block: list[int]
    """The rows and columns that share a scale."""
    config: dict[str, Any]
    """The `quantization_config` by which transformers, SGLang and vLLM load the result."""


def check_quantization(files: ModelFiles, quantization: QuantizationFormat) -> None:
    """Refuse a model that cannot be served in this format. Without its weights, only its config is checked."""
    stored_config = quantization_config(files)
    stored_format = format_of(files)
    if stored_config and stored_format != quantization:
        choice = f', or set it to "{stored_format}"' if stored_format else ""
        raise LongreinError(
            f"{files.folder} is quantized as {stored_format or stored_config.get('quant_method')}, and a second "
            f"quantization to {quantization} would add its error to the first. {_FIX}{choice}."
        )
    if files.has_weights and stored_format:
        _check_release(files)
    elif files.has_weights:
        plan_quantization(files, quantization)


def has_int4_outside_experts(files: ModelFiles) -> bool:
    """Return whether the weights that are in the folder have a packed matrix that is no routed expert's."""
    return any(name.endswith(PACKED_SUFFIX) and not _ROUTED_EXPERT.search(name) for name in _headers(files))


def experts_to_take_apart(files: ModelFiles) -> dict[str, list[str]]:
    """Name the equal runs of rows in each stack of experts, in a family that is also released with them apart."""
    if files.text_config.get("model_type") != "qwen3_5_moe_text":
        return {}
    stacks = {}
    for name, header in _headers(files).items():
        experts, _, stacked = name.rpartition(".")
        if experts.endswith(".experts"):
            projections = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
            numbers = range(header["shape"][0])
            stacks[name] = [
                f"{experts}.{number}.{projection}.weight" for number in numbers for projection in projections
            ]
    return stacks


def plan_quantization(files: ModelFiles, quantization: QuantizationFormat) -> QuantizationPlan:
    """Choose the projections of attention and of the MLPs, or for INT4 in a mixture only the routed experts."""
    shapes = {name: header["shape"] for name, header in _headers(files).items()}
    for stack, matrix_names in experts_to_take_apart(files).items():
        expert_count, rows, columns = shapes.pop(stack)
        shapes |= {name: [rows * expert_count // len(matrix_names), columns] for name in matrix_names}
    trained = [name for name in shapes if not UNTRAINED_PARTS.search(name)]
    stacks = [name for name in trained if "experts" in name and len(shapes[name]) == 3]
    if stacks:
        raise _stacked_experts(files, stacks[0])
    matrices = [name for name in trained if _PROJECTION.search(name) and len(shapes[name]) == 2]
    if quantization == "int4":
        matrices = list(filter(_ROUTED_EXPERT.search, matrices)) or matrices
    if not matrices:
        raise LongreinError(f"{files.folder} has no layers with projections such as q_proj to quantize. {_FIX}.")

    unit = _INT4_GROUP if quantization == "int4" else _SMALLEST_FP8_BLOCK
    for name in matrices:
        sizes = shapes[name][1:] if quantization == "int4" else shapes[name]
        if any(size % unit for size in sizes):
            sides = "columns" if quantization == "int4" else "rows and columns"
            raise LongreinError(
                f"{files.folder} has {name} in the shape {shapes[name]}, and {quantization} needs its {sides} to be "
                f"a multiple of {unit}. {_FIX}."
            )

    others = shapes.keys() - set(matrices)
    kept = {name.removesuffix(".weight") for name in others if name.endswith(".weight") and len(shapes[name]) == 2}
    kept.add("lm_head")  # A tied head is in no file.
    if quantization == "int4":
        return QuantizationPlan(matrices=frozenset(matrices), block=[1, _INT4_GROUP], config=_int4_config(kept))
    # transformers misreads a matrix that its blocks do not fill, and engines refuse to fuse one with the next.
    block = [math.gcd(_FP8_BLOCK, *(size for name in matrices for size in shapes[name]))] * 2
    return QuantizationPlan(matrices=frozenset(matrices), block=block, config=_fp8_config(kept, block))


def _int4_config(kept_modules: set[str]) -> dict[str, Any]:
    """Describe compressed-tensors' W4A16."""
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _INT4_GROUP}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": sorted(set(map(_pattern_for, kept_modules))),
    }


def _pattern_for(module: str) -> str:
    """Match a module in every layer and under any prefix, as each library has its own. A tower is matched whole."""
    tower = UNTRAINED_PARTS.search(module)
    if tower:
        return rf"re:(.*\.)?{re.escape(tower[0].lstrip('.'))}.*"
    return rf"re:(.*\.)?{re.escape(_BEFORE_THE_MODULE.sub('', module))}$"


def _fp8_config(kept_modules: set[str], block: list[int]) -> dict[str, Any]:
    """Describe FP8 in blocks, as DeepSeek's and Qwen's releases do."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
        "modules_to_not_convert": sorted(kept_modules),
    }


def _check_release(files: ModelFiles) -> None:
    for name, header in _headers(files).items():
        is_8_bit_float = header["dtype"].startswith("F8")
        if is_8_bit_float and (header["dtype"] != "F8_E4M3" or "scale" in name):
            raise LongreinError(f"{files.folder} has {name} as {header['dtype']}, which cannot be served. {_FIX}.")
        if (is_8_bit_float or name.endswith(PACKED_SUFFIX)) and len(header["shape"]) != 2:
            raise _stacked_experts(files, name)


def _stacked_experts(files: ModelFiles, name: str) -> LongreinError:
    return LongreinError(
        f"{files.folder} keeps all of a layer's experts in one tensor, {name}, and quantized rollouts need a matrix "
        f"for each. {_FIX}, or start from an FP8 or INT4 release that has them apart."
    )


def _headers(files: ModelFiles) -> dict[str, Any]:
    headers: dict[str, Any] = {}
    for path in files.weight_files():
        headers |= read_header(path)[0]
    return headers
