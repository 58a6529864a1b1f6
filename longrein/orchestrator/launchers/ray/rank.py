"""One trainer rank on a Ray node: a child process of an actor, with a run folder of its own on that node."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock
from msgspec.structs import replace

from longrein.models.files import ModelFiles
from longrein.orchestrator.checkpoints import RemoteCheckpoint
from longrein.orchestrator.launchers.ray.actors import ServiceActor
from longrein.runtime import storage
from longrein.runtime.checksums import seal
from longrein.runtime.files import atomically, remove
from longrein.runtime.run_folder import PolicyFolder
from longrein.trainer.protocol import TRAIN_WORKER_MODULE, TrainJob
from longrein.trainer.rpc import StartRequest, WorkerReply
from longrein.trainer.worker_group import rank_process
from longrein.weights.dequantize import dequantized
from longrein.weights.store import WeightStore


@dataclass(frozen=True, kw_only=True)
class RankActorSpec:
    """Which rank of which policy's trainer an actor runs."""

    policy: PolicyFolder
    rank: int
    env: dict[str, str]


class RankActor(ServiceActor):
    """The actor that owns one rank's process, and fills and empties that rank's run folder."""

    @asynccontextmanager
    async def serve(self, spec: RankActorSpec) -> AsyncIterator[None]:
        """Run the rank's process, which then waits for its start request."""
        folder = self.node_folder(spec.policy)
        self._run_dir = folder.scratch / f"rank-{spec.rank}"
        self._resumed = folder.scratch / "resumed"
        remove(self._run_dir)
        self._run_dir.mkdir(parents=True)
        self._resumed_lock = FileLock(folder.scratch / "resumed.lock")
        log = folder.logs / f"trainer-{spec.rank}.log"
        try:
            async with rank_process(TRAIN_WORKER_MODULE, log, self._gloo_environment() | spec.env) as transport:
                self._transport = transport
                yield
        finally:
            remove(self._run_dir)

    async def send(self, request: bytes) -> WorkerReply:
        """Pass an encoded request on to the rank."""
        return await self._transport.send(request)

    async def stage(
        self, start: StartRequest[TrainJob], records: dict[str, bytes], checkpoint: RemoteCheckpoint | None
    ) -> StartRequest[TrainJob]:
        """Bring the models, the checkpoint and the weight store's records to this node.

        `start` names models as the config does. The request that is returned names this node's copies.
        """
        job = replace(start.job, run_dir=str(self._run_dir))
        self._policy_folder = job.folder
        self._policy_folder.scratch.mkdir(parents=True)
        self._store = WeightStore.of(self._policy_folder)
        self._store.folder.mkdir(parents=True)
        for name, record in records.items():
            (self._store.folder / name).write_bytes(record)
        self._handed_over = set(records)

        job = replace(job, model=await asyncio.to_thread(_download_model, job.model))
        if job.teacher is not None:
            job = replace(job, teacher=await asyncio.to_thread(_download_model, job.teacher))
        if checkpoint is not None:
            job = replace(job, checkpoint=str(await asyncio.to_thread(self._download_checkpoint, checkpoint)))
        return replace(start, job=job, config=json.dumps(self.with_node_paths(json.loads(start.config))))

    async def drop_checkpoint(self) -> None:
        """Delete this node's copy of the checkpoint, once every rank has loaded it."""
        with self._resumed_lock:
            remove(self._resumed)

    async def take_episodes(self, packed: bytes) -> None:
        """Put the next step's episodes in the rank's trajectory store, in place of the last step's."""
        self._policy_folder.run.trajectories.mkdir(exist_ok=True)
        (self._policy_folder.run.trajectories / "step.sqlite").write_bytes(packed)

    async def hand_over_checkpoint(self, folder: Path, url: str) -> dict[str, str]:
        """Move the rank's part of a checkpoint to run storage, and return the checksums of its files."""
        checksums = await asyncio.to_thread(seal, folder)
        await asyncio.to_thread(storage.upload_folder, folder, url)
        remove(folder)
        return checksums

    async def hand_over_profiles(self) -> dict[str, bytes]:
        """Return the profiler's traces by their file names, and delete them here."""
        traces = {path.name: path.read_bytes() for path in self._policy_folder.profiles.glob("*")}
        remove(self._policy_folder.profiles)
        return traces

    async def hand_over_weights(self, url: str) -> list[str]:
        """Upload the weight store's new files, and return their names with the versions' records last.

        Only the records stay on this node.
        """
        new_files = [path for path in self._store.folder.iterdir() if path.name not in self._handed_over]
        for path in new_files:
            await asyncio.to_thread(storage.upload, path, f"{url}/{path.name}")
            if path.suffix == ".json":
                self._handed_over.add(path.name)
            else:
                path.unlink()
        return sorted((path.name for path in new_files), key=lambda name: (name[0].isdigit(), name.endswith(".json")))

    def _gloo_environment(self) -> dict[str, str]:
        """Point Gloo at the network interface that has the address which Ray uses."""
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == self.address for address in addresses):
                return {"GLOO_SOCKET_IFNAME": interface}
        return {}

    def _download_checkpoint(self, checkpoint: RemoteCheckpoint) -> Path:
        """Download a checkpoint once for all the ranks of a node."""
        folder = self._resumed / checkpoint.url.rpartition("/")[2]
        with self._resumed_lock:
            if not folder.exists():
                remove(folder.parent)
                with atomically(folder) as draft:
                    checkpoint.download(draft)
        return folder


def _download_model(name: str) -> str:
    return str(dequantized(ModelFiles.find(name, weights=True)).folder)
