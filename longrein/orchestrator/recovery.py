"""Writing a version's weights from a checkpoint, when a snapshot or delta that it rests on is damaged or gone."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path

from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints, on_this_machine
from longrein.orchestrator.parts import trainable
from longrein.runtime.extras import require_torch
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.temporary import temporary_folder
from longrein.telemetry.logs import log
from longrein.trainer.client import start_trainer
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import TrainJob
from longrein.types.errors import LongreinError
from longrein.weights.codec import CorruptWeights
from longrein.weights.folders import write_version
from longrein.weights.store import WeightStore


async def write_weights(run: RunFolder, number: int, folder: Path) -> None:
    """Write a version as a model or adapter folder: from the weight store, or else from a checkpoint."""
    try:
        await asyncio.to_thread(write_version, run, number, folder)
    except CorruptWeights as damage:
        state = _checkpoint_past(damage, run, number)
        log.warning(f"{damage} The weights are taken from the checkpoint of step {state.step}.")
        with temporary_folder(folder.parent) as scratch:
            snapshot = await _snapshot_of(state, run, scratch)
            await asyncio.to_thread(write_version, run, number, folder, snapshot)


def _checkpoint_past(damage: CorruptWeights, run: RunFolder, number: int) -> Checkpoint:
    """The newest checkpoint from which the version is reached without the damaged file."""
    store, states = WeightStore.of(run), Checkpoints(run.checkpoints).states()
    for state in reversed(states):
        with suppress(CorruptWeights):
            route = store.files_to_reach(number, store.version(state.version_of(run.policy)).checksum)
            if all(path.suffix == ".delta" and path != damage.path for _, path in route):
                return state
    steps = ", ".join(str(state.step) for state in states)
    others = f", or export a step that has a checkpoint: {steps}" if steps else ""
    raise LongreinError(f"{damage} Restore it from a copy{others}.") from damage


async def _snapshot_of(state: Checkpoint, run: RunFolder, scratch: Path) -> Path:
    """Have one rank on the CPU load the checkpoint, and publish its weights into a store of its own."""
    require_torch("Reading a checkpoint")
    saved = await Checkpoints(run.checkpoints).verified(state)
    saved = await asyncio.to_thread(on_this_machine, saved, scratch / "checkpoint") / (run.policy or "")
    settings, record = run.settings(), run.record()
    trainer = (settings["policies"][run.policy] if run.policy else settings)["trainer"]
    config = BackendConfig(
        backend=json.loads((saved / "learner.json").read_bytes()).get("backend", "fsdp"),
        lora=trainer.get("lora"),
        precision=trainer.get("precision"),
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    model = await asyncio.to_thread(trainable, record.model, config)
    number = state.version_of(run.policy)
    objective = "reward-model" if record.command == "reward" else "sft"
    job = TrainJob(
        run_dir=str(scratch), model=str(model.folder), objective=objective, checkpoint=str(saved), version=number
    )
    async with start_trainer(config, job, {}) as restored:
        if restored.version.checksum != WeightStore.of(run).version(number).checksum:
            raise LongreinError(
                f"The checkpoint of step {state.step} does not give version {number}: it is damaged, or the model "
                f"{record.model} has changed. Put back what has changed."
            )
    return WeightStore.of(job.run).snapshot(number)
