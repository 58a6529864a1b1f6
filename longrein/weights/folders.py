"""A version as a Hugging Face model folder."""

import json
from pathlib import Path

from longrein.core.files import atomically
from longrein.core.models import ModelFiles
from longrein.weights.replica import Replica
from longrein.weights.store import WeightStore

WEIGHTS_FILE = "model.safetensors"


def write_model(store: WeightStore, number: int, tokenizer: Path, folder: Path) -> None:
    """`tokenizer` is a model folder without its weights. A folder that holds this version is left as it is."""
    weights = folder / WEIGHTS_FILE
    if weights.exists() and Replica(weights).checksum == store.version(number).checksum:
        return
    files = ModelFiles(tokenizer)
    config = {key: value for key, value in files.read_json("config.json").items() if key != "torch_dtype"}
    with atomically(folder) as draft:
        files.copy_without_weights(draft)
        (draft / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}, indent=2) + "\n")
        store.materialise(number, draft / WEIGHTS_FILE)
