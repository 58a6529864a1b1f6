"""Finding a Hugging Face model's files, and what they say without loading it."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from longrein.runtime.files import read_text
from longrein.types.errors import LongreinError

TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
UNTRAINED_PARTS = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|mm_projector|mtp)\.")
"""What the names of the tensors that text never reaches have in them."""
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", TOOL_USE_TEMPLATE)
_PLACES_SAMPLED = 32


@dataclass(frozen=True)
class ModelFiles:
    """The folder of a Hugging Face model, on this machine."""

    folder: Path

    @classmethod
    def find(cls, name: str, *, weights: bool, report: Callable[[str], object] | None = None) -> "ModelFiles":
        """Find a model by its folder or its hub name. Weights are fetched only if asked for.

        Lines about a download's progress go to `report`, or else to the log.
        """
        folder = Path(name).expanduser()
        if not folder.is_dir():
            folder = _download(name, weights=weights, report=report)
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            raise LongreinError(f"{name} is a LoRA adapter. `longrein export RUN_DIR --format model` merges it.")
        if not (folder / "config.json").is_file():
            raise LongreinError(f"{name} has no config.json. Give a Hugging Face model's folder or hub name.")
        if weights and not any(folder.glob("*.safetensors")):
            raise LongreinError(f"{name} has no *.safetensors weights. Save them with `save_pretrained`.")
        return cls(folder.resolve())

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the file's object, or an empty one if the model has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(read_text(path, "model file"))) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise LongreinError(f"{path} is not a JSON object: {error}. Download the model again.") from error

    @property
    def has_weights(self) -> bool:
        """Whether any of the model's weights are in the folder."""
        return any(self.folder.glob("*.safetensors"))

    @property
    def text_config(self) -> dict[str, Any]:
        """The model's config.json, with the keys of any nested language model laid over it."""
        config = self.read_json("config.json")
        return {**config, **(config.get("text_config") or {})}

    @property
    def eos_ids(self) -> set[int]:
        """Every token id that either of the model's configs names as the end of a sequence."""
        ids: set[int] = set()
        for source in (self.text_config, self.read_json("generation_config.json")):
            value = source.get("eos_token_id")
            if isinstance(value, list):
                ids.update(value)
            elif value is not None:
                ids.add(value)
        return ids

    def weight_files(self) -> list[Path]:
        """List the safetensors files. Where two have a tensor, as after a second save, the later one's counts.

        That is the one which transformers would read: `model.safetensors`, or else one that the index lists.
        """
        indexed = set(self.read_json("model.safetensors.index.json").get("weight_map", {}).values())
        paths = self.folder.glob("*.safetensors")
        return sorted(paths, key=lambda path: (path.name == "model.safetensors", path.name in indexed, path.name))

    def fingerprint(self) -> str:
        """Return a hash of the weights' files."""
        digest = xxhash.xxh3_128()
        for path in sorted(self.folder.glob("*.safetensors")):
            with path.open("rb") as file:
                while block := file.read(2**24):
                    digest.update(block)
        return digest.hexdigest()

    def sample_digest(self) -> str:
        """Return a hash of a few places in each of the weights' files, which quickly tells two checkpoints apart."""
        digest = xxhash.xxh3_128()
        for path in self.weight_files():
            size = path.stat().st_size
            with path.open("rb") as file:
                for place in range(_PLACES_SAMPLED):
                    file.seek(size * place // _PLACES_SAMPLED)
                    digest.update(file.read(2**14))
        return digest.hexdigest()

    def copy_without_weights(self, target: Path) -> None:
        """Copy the configs, the tokenizer and the chat templates to another folder."""
        target.mkdir(parents=True, exist_ok=True)
        for pattern in _SMALL_FILES:
            for path in self.folder.glob(pattern):
                if not path.name.endswith(".index.json"):
                    copy = target / path.relative_to(self.folder)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)


def _download(name: str, *, weights: bool, report: Callable[[str], object] | None) -> Path:
    if name.startswith((".", "/", "~")):
        raise LongreinError(f"The model folder {name} does not exist.")
    from longrein.models.hub import download  # The hub's client is slow to import, and a folder needs none of it.

    return download(name, weights=weights, report=report)
