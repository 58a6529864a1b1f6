"""Writing a version's weights from a checkpoint, when a snapshot or delta that it rests on is damaged or gone."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints, on_this_machine
from longrein.orchestrator.trainable import fetch_trainable
from longrein.runtime.accelerator import with_devices
from longrein.runtime.extras import require_torch
from longrein.runtime.run_folder import PolicyFolder, RunFolder
from longrein.runtime.temporary import temporary_folder
from longrein.telemetry.logs import log
from longrein.trainer.client import start_trainer
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import TrainJob
from longrein.types.errors import LongreinError
from longrein.weights.codec import CorruptWeights
from longrein.weights.folders import write_version
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.store import WeightStore


async def write_weights(policy: PolicyFolder, number: int, folder: Path) -> None:
    """Write a version as a model or adapter folder: from the weight store, or else from a checkpoint."""
    try:
        await asyncio.to_thread(write_version, policy, number, folder)
    except CorruptWeights as damage:
        checkpoint = _checkpoint_past(damage, policy, number)
        log.warning(f"{damage} The weights are taken from the checkpoint of step {checkpoint.step}.")
        with temporary_folder(folder.parent) as scratch:
            snapshot = await _snapshot_of(checkpoint, policy, scratch)
            await asyncio.to_thread(write_version, policy, number, folder, snapshot)


def _checkpoint_past(damage: CorruptWeights, policy: PolicyFolder, number: int) -> Checkpoint:
    """Find the newest checkpoint from which deltas lead to the version without the damaged file."""
    store = WeightStore.of(policy)
    checkpoints = Checkpoints(policy.run).readable()
    for checkpoint in reversed(checkpoints):
        with suppress(CorruptWeights):
            saved_version = store.version(checkpoint.version_of(policy.id))
            route = store.files_to_reach(number, saved_version.checksum)
            if all(path.suffix == ".delta" and path != damage.path for _, path in route):
                return checkpoint
    steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
    alternative = f", or export a step that has a checkpoint: {steps}" if steps else ""
    raise LongreinError(f"{damage} Restore it from a copy{alternative}.") from damage


async def _snapshot_of(checkpoint: Checkpoint, policy: PolicyFolder, scratch: Path) -> LocalCheckpoint:
    """Have one rank on the CPU load the checkpoint, and publish its weights into a store of its own."""
    require_torch("Reading a checkpoint")
    trainer_folder = policy.subfolder(await Checkpoints(policy.run).verify(checkpoint))
    trainer_folder = await asyncio.to_thread(on_this_machine, trainer_folder, scratch / "checkpoint")
    trainer_table = policy.settings()["trainer"]
    config = BackendConfig(
        backend=backend_of_checkpoint(trainer_folder, trainer_table),
        lora=trainer_table.get("lora"),
        draft_head=trainer_table.get("draft_head", False),
        precision=trainer_table.get("precision"),
        quantization=trainer_table.get("quantization"),
        env=with_devices({}, ""),
    )
    record = policy.record()
    model = await asyncio.to_thread(fetch_trainable, record.model, config)
    number = checkpoint.version_of(policy.id)
    job = TrainJob(
        run_dir=str(scratch),
        model=str(model.folder),
        objective="reward-model" if record.command == "reward" else "sft",
        checkpoint=str(trainer_folder),
        version=number,
    )
    async with start_trainer(config, job, {}):
        snapshot = WeightStore.of(RunFolder(scratch).policy()).snapshot(number)
    checksum = WeightStore.of(policy).version(number).checksum
    try:
        return await asyncio.to_thread(LocalCheckpoint, snapshot, checksum)
    except CorruptWeights as error:
        raise LongreinError(
            f"The checkpoint of step {checkpoint.step} does not give version {number}: it is damaged, or the model "
            f"{record.model} has changed. Put back what has changed."
        ) from error


def backend_of_checkpoint(trainer_folder: Path, trainer_table: dict[str, Any]) -> Any:
    """Return the `trainer.backend` setting that can read a checkpoint, given the run's stored `[trainer]` table.

    A checkpoint has only its backend's name. The folder of the backend's file, and its options, are in the config.
    """
    name = json.loads((trainer_folder / "learner.json").read_bytes()).get("backend", "fsdp")
    setting = trainer_table.get("backend", name)
    kind = setting.get("kind", "") if isinstance(setting, dict) else setting
    if Path(kind).name == name:
        return setting
    return name  # A finished run takes a config with another backend, as it loads no checkpoint.
