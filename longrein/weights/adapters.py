"""Someone's peft folder as a policy's one version, which engines then take as they take a trainer's."""

import shutil
from pathlib import Path
from typing import Any

from longrein.models.files import ModelFiles
from longrein.runtime.files import atomically
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.store import WeightStore


def read_adapter(folder: Path) -> dict[str, Any]:
    """Read the `adapter_config.json` of a peft folder, which must hold a LoRA adapter."""
    config = ModelFiles(folder).read_json(ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA" or "r" not in config or not (folder / ADAPTER_FILE).is_file():
        raise LongreinError(f"{folder} is not a LoRA adapter: a peft folder with {ADAPTER_CONFIG} and {ADAPTER_FILE}.")
    return config


def store_adapter(store: WeightStore, folder: Path, base: ModelFiles) -> Version:
    """Copy a peft folder into a store as version 0. In a resumed run, it must be the one that is there already."""
    adapter = LoRAMetadata(config=read_adapter(folder), base=base.fingerprint())
    store.folder.mkdir(parents=True, exist_ok=True)
    with atomically(store.snapshot(0)) as draft:
        shutil.copyfile(folder / ADAPTER_FILE, draft)
        checksum = LocalCheckpoint(draft).checksum
        version = Version(policy=store.policy, number=0, parent=None, checksum=checksum, step=0)
        if store.numbers() and (store.version(0) != version or store.adapter() != adapter):
            raise LongreinError(
                f"The adapter in {folder}, or its model, has changed since this run began. Put it back, or start a "
                "new run with another run_dir."
            )
    store.describe_adapter(adapter)
    store.add(version)
    return version
