"""The trainer of a run, as the training loop sees it. This module imports no torch."""

from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from types import NoneType
from typing import Any

import msgspec

from longrein.telemetry.metrics import Metrics
from longrein.trainer import rpc
from longrein.trainer.config import BackendConfig
from longrein.trainer.protocol import (
    TRAIN_WORKER_MODULE,
    EvaluateRequest,
    OffloadRequest,
    OnloadRequest,
    PublishRequest,
    SaveRequest,
    SenderAddressesRequest,
    SenderRequest,
    SnapshotRequest,
    StepReport,
    StepRequest,
    TrainJob,
    VersionRequest,
)
from longrein.trainer.worker_group import WorkerGroup, local_workers
from longrein.types.versions import Version


class Trainer:
    """A handle on the ranks that train one policy."""

    def __init__(self, workers: WorkerGroup, version: Version, sender_addresses: Sequence[bytes] = ()) -> None:
        self._workers = workers
        self.sender_addresses = sender_addresses
        """How each rank's half of the weight transport is reached."""
        self.version = version
        """The version that the ranks last published, or else the one that they loaded."""

    async def step(self, step: int, data: Sequence[Any]) -> StepReport:
        """Train on one step's data, which is what the job's objective takes: groups of episodes, or examples."""
        request = StepRequest(step=step, data=msgspec.Raw(rpc.encode(data)))
        return await self._workers.call(request, StepReport)

    async def evaluate(self, data: Sequence[Any]) -> Metrics:
        """Score held-out data under the job's objective, without training."""
        request = EvaluateRequest(data=msgspec.Raw(rpc.encode(data)))
        return await self._workers.call(request, Metrics)

    def publish(self, step: int) -> Awaitable[Version]:
        """Store the weights as they are at this call as a new version. Training can go on before it is awaited."""
        return self._note_version(self._workers.call(PublishRequest(step=step), Version))

    async def snapshot(self) -> Version:
        """Store the last version whole. No step may have been taken since it was published."""
        return await self._note_version(self._workers.call(SnapshotRequest(), Version))

    async def wait_until_stored(self) -> None:
        """Wait until the run's weight store has the files of `version`. On one machine, it has them already."""

    async def call_senders(self, message: bytes) -> bytes:
        """Pass a message to each rank's half of the weight transport, and return the first rank's answer."""
        return await self._workers.call(SenderRequest(message=message), bytes)

    def save(self, folder: Path) -> Awaitable[object]:
        """Write a checkpoint of the state as it is at this call. Training can go on before the result is awaited."""
        return self._workers.call(SaveRequest(folder=folder), NoneType)

    async def offload(self) -> None:
        """Move the ranks' state to the host, which frees their GPUs. Until `onload`, only `save` may be called."""
        await self._workers.call(OffloadRequest(), NoneType)

    async def onload(self) -> None:
        """Move the ranks' state back to their GPUs."""
        await self._workers.call(OnloadRequest(), NoneType)

    def ranks_lost(self) -> list[Awaitable[object]]:
        """Return a wait for each rank, which ends once that rank has failed or gone."""
        return self._workers.ranks_lost()

    async def _note_version(self, stored: Awaitable[Version]) -> Version:
        """Wait until the ranks have stored a version, and make it the trainer's."""
        self.version = await stored
        return self.version


@asynccontextmanager
async def start_trainer(config: BackendConfig, job: TrainJob, env: dict[str, str]) -> AsyncIterator[Trainer]:
    """Run a trainer on this machine for the length of the block, which is entered once the model has loaded."""
    async with local_workers(TRAIN_WORKER_MODULE, config, job, job.folder, env) as workers:
        version = await workers.call(VersionRequest(), Version)
        yield Trainer(workers, version, await workers.call(SenderAddressesRequest(), list[bytes]))
