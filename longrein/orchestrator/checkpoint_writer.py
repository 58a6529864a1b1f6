"""Writing the training loop's checkpoints in the background, and finishing them whatever ends the run."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from longrein.orchestrator.callbacks import Training
from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints
from longrein.orchestrator.policy_runtime import PolicyRuntimes
from longrein.orchestrator.run import Run
from longrein.orchestrator.sources.base import TrainSource
from longrein.orchestrator.state import Phase
from longrein.runtime.stopping import finish_saves
from longrein.telemetry.metrics import metric_key
from longrein.telemetry.spans import span
from longrein.trainer.config import BackendConfig
from longrein.weights.store import WeightStore


class CheckpointWriter:
    """Saves checkpoints while training goes on.

    A save has two halves. The first, which `save` waits for, fixes what the checkpoint holds and asks the trainers to
    write. The second runs in the background: it waits for their files, commits the checkpoint and deletes old ones.
    One checkpoint is written at a time. Neither half is cancelled with the loop, so Ctrl-C loses no begun checkpoint.
    """

    def __init__(
        self,
        run: Run,
        config: BackendConfig,
        training: Training,
        source: TrainSource,
        policies: PolicyRuntimes,
        *,
        on_saved: Callable[[Path], Awaitable[None]],
    ) -> None:
        self._run = run
        self._config = config
        self._training = training
        self._source = source
        self._policies = policies
        self._on_saved = on_saved
        self._checkpoints = Checkpoints(run.folder)
        self._last_begun_step = run.resume_point.checkpoint.step
        self._task_group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._completion: asyncio.Task[None] | None = None
        """The second half of the last save."""

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Allow saves for the length of the block, which ends only once the last of them is whole."""
        async with self._task_group:
            try:
                yield
                self._run.state.phase = Phase.SAVING
                if self._completion is not None:
                    await asyncio.shield(self._completion)
            except BaseException:
                await self._finish_begun_saves()
                raise

    async def save(self) -> None:
        """Begin a checkpoint of the present step, unless it has one."""
        if self._training.step == self._last_begun_step:
            return
        self._last_begun_step = self._training.step
        self._run.state.phase = Phase.SAVING
        self._run.state.saves_in_progress += 1
        await asyncio.shield(self._start_task(self._begin()))

    async def _begin(self) -> None:
        training = self._training
        started = time.monotonic()
        versions = await self._policies.publish(training.step)  # With no engine to feed, only now are they published.
        for policy_id, version in versions.items():
            training.metrics[metric_key(self._policies[policy_id].folder, "weights/version")] = version.number
        if self._completion is not None:
            await self._completion

        checkpoint = Checkpoint(
            step=training.step,
            versions={policy_id: version.number for policy_id, version in versions.items()},
            sampler_state=self._source.sampler_state,
            metrics=dict(training.metrics),
        )
        trainer_folder = await self._checkpoints.begin(checkpoint)
        writes = []
        for policy_id, trainer in self._policies.trainers.items():
            writes.append(trainer.save(self._policies[policy_id].folder.subfolder(trainer_folder)))
        self._completion = self._start_task(self._complete(checkpoint, asyncio.gather(*writes)))
        training.metrics["time/checkpoint"] = time.monotonic() - started

    async def _complete(self, checkpoint: Checkpoint, written: Awaitable[object]) -> None:
        with span("checkpoint", **{"longrein.step": checkpoint.step}):
            await written
            folder = await self._checkpoints.commit(checkpoint)
        self._run.state.saved_step = checkpoint.step
        self._run.state.saves_in_progress -= 1
        await self._on_saved(folder)

        await self._checkpoints.prune(self._config.keep_checkpoints, self._training.history)
        for policy_id in self._policies.trainers:
            store = WeightStore.of(self._policies[policy_id].folder)
            saved_versions = self._checkpoints.versions(policy_id).values()
            await asyncio.to_thread(store.prune, self._config.keep_snapshots, saved_versions)

    async def _finish_begun_saves(self) -> None:
        """Wait for the saves that are under way, while the trainers can still write and the user has patience."""
        stop_at_once = self._run.control.stop_at_once
        if not self._tasks or stop_at_once.is_set():
            return
        self._run.state.phase = Phase.FINISHING_CHECKPOINT
        ranks_lost = [lost for trainer in self._policies.trainers.values() for lost in trainer.ranks_lost()]
        await finish_saves(self._tasks, unless=[stop_at_once.wait(), *ranks_lost])

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._task_group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
