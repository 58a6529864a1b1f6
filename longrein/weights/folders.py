"""A version as a folder that other tools load: a Hugging Face model, or a peft adapter."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import QuantizationFormat, format_of
from longrein.runtime.files import atomically, read_record, write_record
from longrein.runtime.run_folder import PolicyFolder
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata
from longrein.weights.codec import CorruptWeights
from longrein.weights.export import with_bf16_dtype
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.quantize import as_served
from longrein.weights.store import WeightStore

WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_BASE_RECORD = "longrein_base.json"
_BASE_FORMAT = 1


class _AdapterBase(msgspec.Struct, kw_only=True):
    """The form of the model that an adapter was trained on, for which peft's config has no key."""

    format: int = _BASE_FORMAT
    quantization: QuantizationFormat


def write_version(policy: PolicyFolder, number: int, folder: Path, snapshot: LocalCheckpoint | None = None) -> None:
    """Write a version to a folder, unless that holds it already.

    `snapshot` is a file of this version or an earlier one, to start from in place of the store's own. It is used up.
    """
    store = WeightStore.of(policy)
    files = ModelFiles(policy.tokenizer)
    adapter = store.adapter()
    weights = folder / (ADAPTER_FILE if adapter else WEIGHTS_FILE)
    with suppress(CorruptWeights):  # A damaged one is written again.
        if weights.exists():
            LocalCheckpoint(weights, store.version(number).checksum)
            return
    with atomically(folder) as draft:
        files.copy_without_weights(draft)
        if adapter:
            (draft / "config.json").unlink()
            _write_json(draft / ADAPTER_CONFIG, adapter.config | {"base_model_name_or_path": policy.record().model})
            if quantization := format_of(files):
                write_record(draft / _BASE_RECORD, _AdapterBase(quantization=quantization))
        else:
            _write_json(draft / "config.json", _model_config(files, scalar=policy.record().command == "reward"))
        if snapshot is not None:
            snapshot.move_to(draft / weights.name)
        store.materialize(number, draft / weights.name, snapshot)


def base_quantization(adapter_folder: Path) -> QuantizationFormat | None:
    """Return the format of the model that an adapter was trained on, or None if that was not quantized."""
    path = adapter_folder / _BASE_RECORD
    if not path.exists():
        return None
    try:
        return read_record(path, _AdapterBase, _BASE_FORMAT).quantization
    except (OSError, msgspec.DecodeError) as error:
        raise LongreinError(f"Cannot read {path}: {error}. Export the adapter again.") from error


def base_of(policy: PolicyFolder, adapter: LoRAMetadata) -> Path:
    """Find the folder of the model that a run's adapter is for, and check that it is still the same model."""
    quantization = format_of(ModelFiles(policy.tokenizer))  # The config there is that of the model as it was served.
    files = as_served(ModelFiles.find(policy.record().model, weights=True), quantization)
    adapter.check_base(files.fingerprint(), f"The model in {files.folder}")
    return files.folder


def _model_config(files: ModelFiles, *, scalar: bool) -> dict[str, Any]:
    """Build the `config.json` of a trained model. With `scalar`, it is a reward model, which gives one number."""
    config = files.read_json("config.json")
    if scalar:
        names = [name.replace("ForCausalLM", "ForSequenceClassification") for name in config.get("architectures", ())]
        config |= {"architectures": names, "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    return with_bf16_dtype(config)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
