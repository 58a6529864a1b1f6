"""The quantized model that a run with `trainer.quantization` starts from, and the bf16 weights behind it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from longrein.models import kimi
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import PACKED_SUFFIX, QuantizationFormat, format_of
from longrein.runtime.extras import require_torch
from longrein.weights.converted import converted_copy, write_shards, write_small_files
from longrein.weights.dequantize import dequantized
from longrein.weights.export import with_bf16_dtype
from longrein.weights.quantization_plan import check_quantization, experts_to_take_apart, plan_quantization

if TYPE_CHECKING:
    from torch import Tensor

_ORIGINAL = "quantized_from"
"""In a copy that was quantized here: a link to the model that it was made from."""


def as_served(files: ModelFiles, quantization: QuantizationFormat | None) -> ModelFiles:
    """Return a model in the form that a run's engines start from: in this format or, with None, in bf16.

    A model that has that form is returned as it is. Any other is converted once and cached.
    """
    if quantization is None:
        return dequantized(files)
    check_quantization(files, quantization)
    if format_of(files) is None:
        require_torch("Quantizing a model")
        if experts_to_take_apart(files):
            files = converted_copy(files, "bf16", _write_with_experts_apart)
        return converted_copy(files, quantization, partial(_write_quantized, quantization=quantization))
    config = files.read_json("config.json")
    if kimi.with_standard_model_type(config) != config:
        return converted_copy(files, quantization, _link_without_remote_code)
    return files


def original_of(served: ModelFiles) -> ModelFiles | None:
    """Return the model that `as_served` quantized, or None if it did not, as with a release."""
    link = served.folder / _ORIGINAL
    return ModelFiles(link.resolve()) if link.is_symlink() else None


def master_weights(served: ModelFiles) -> ModelFiles:
    """Return the model that a trainer loads for a served one: the original if there is one, or else its bf16 values."""
    return original_of(served) or dequantized(served)


def _write_quantized(files: ModelFiles, folder: Path, *, quantization: QuantizationFormat) -> None:
    import torch

    from longrein.models.quantization.checkpoint import QuantizedCheckpoint
    from longrein.models.quantization.quantizer import Quantizer, pack_int4

    plan = plan_quantization(files, quantization)
    original = QuantizedCheckpoint(files)

    def convert(name: str) -> dict[str, "Tensor"]:
        weights = original.stored(name)
        if name not in plan.matrices:
            return {name: weights}
        quantizer = Quantizer.fit(weights, quantization, plan.block)
        codes = quantizer.encode(weights)
        if quantization == "fp8":
            return {name: codes, f"{name}_scale_inv": quantizer.scales}
        return {
            name + PACKED_SUFFIX: pack_int4(codes),
            f"{name}_scale": quantizer.scales,
            f"{name}_shape": torch.tensor(weights.shape),
        }

    config = with_bf16_dtype(files.read_json("config.json")) | {"quantization_config": plan.config}
    write_small_files(files, config, folder)
    write_shards(original.file_names, convert, folder)
    (folder / _ORIGINAL).symlink_to(files.folder.resolve(), target_is_directory=True)


def _write_with_experts_apart(files: ModelFiles, folder: Path) -> None:
    from longrein.models.quantization.checkpoint import QuantizedCheckpoint

    stacks = experts_to_take_apart(files)
    original = QuantizedCheckpoint(files)

    def convert(name: str) -> dict[str, "Tensor"]:
        if name not in stacks:
            return {name: original.stored(name)}
        matrices = original.stored(name).flatten(0, 1).chunk(len(stacks[name]))
        return {matrix_name: matrix.clone() for matrix_name, matrix in zip(stacks[name], matrices, strict=True)}

    write_small_files(files, files.read_json("config.json"), folder)
    write_shards(original.file_names, convert, folder)


def _link_without_remote_code(files: ModelFiles, folder: Path) -> None:
    write_small_files(files, files.read_json("config.json"), folder)
    for path in (*files.weight_files(), *files.folder.glob("*.index.json")):
        (folder / path.name).symlink_to(path.resolve())
