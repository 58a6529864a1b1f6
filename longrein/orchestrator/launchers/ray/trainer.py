"""The trainer on a Ray cluster.

Each rank is a child process of an actor, and works in a run folder of its own on that node. Calls reach it through
`RayTransport`. The nodes share no disk, so `RayTrainer` moves the files: episodes in, and weights and checkpoints out.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import Any

import psutil
import ray
from filelock import FileLock
from msgspec.structs import replace

from longrein.models.files import ModelFiles
from longrein.orchestrator.checkpoints import RemoteCheckpoint, point_to, stored_at
from longrein.orchestrator.launchers.ray.actors import ServiceActor, actor, answer, in_bundle, placed, started
from longrein.runtime import storage
from longrein.runtime.checksums import seal
from longrein.runtime.files import atomically, remove
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TRAIN_WORKER_MODULE, SaveRequest, StepReport, TrainJob, VersionRequest
from longrein.trainer.rpc import StartRequest, WorkerReply
from longrein.trainer.worker_group import WorkerGroup, rank_process, start_requests
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import Group
from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.dequantize import dequantized
from longrein.weights.store import WeightStore

_NAME = "trainer"


class RankNode(ServiceActor):
    """The actor that owns one rank's process, and fills and empties that rank's run folder."""

    async def open(self, stack: AsyncExitStack, *arguments: Any) -> None:
        rank, env = arguments
        self._run_dir = self.folder / f"rank-{rank}"
        remove(self._run_dir)
        stack.callback(remove, self._run_dir)
        log = self.folder / "logs" / f"trainer-{rank}.log"
        process = rank_process(TRAIN_WORKER_MODULE, log, self._gloo_environment() | env)
        self._transport = await stack.enter_async_context(process)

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
        return replace(start, job=job, config=json.dumps(self.localised(json.loads(start.config))))

    async def drop_checkpoint(self) -> None:
        """Delete this node's copy of the checkpoint, once every rank has loaded it."""
        with FileLock(self.folder / "resumed.lock"):
            remove(self.folder / "resumed")

    async def take_episodes(self, shard: bytes) -> None:
        """Put the next step's episodes in the rank's trajectory store, in place of the last step's."""
        self._policy_folder.run.trajectories.mkdir(exist_ok=True)
        (self._policy_folder.run.trajectories / "step.sqlite").write_bytes(shard)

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
        folder = self.folder / "resumed" / checkpoint.url.rpartition("/")[2]
        with FileLock(self.folder / "resumed.lock"):
            if not folder.exists():
                remove(folder.parent)
                with atomically(folder) as draft:
                    checkpoint.download(draft)
        return folder


def _download_model(name: str) -> str:
    return str(dequantized(ModelFiles.find(name, weights=True)).folder)


class RayTransport:
    """A `RankTransport` to a rank on any node, through the actor that owns it."""

    def __init__(self, rank_node: Any) -> None:
        self._rank_node = rank_node

    def send(self, request: bytes) -> Awaitable[WorkerReply]:
        return answer(self._rank_node.send.remote(request), _NAME)

    async def lost(self) -> None:
        with suppress(LongreinError):
            await answer(self._rank_node.failure.remote(), _NAME)


class RayTrainer(Trainer):
    """A trainer whose ranks see none of the controller's files."""

    def __init__(
        self,
        workers: WorkerGroup,
        version: Version,
        *,
        rank_nodes: list[Any],
        rank_jobs: list[TrainJob],
        job: TrainJob,
        config: TrainerConfig,
        trajectories: TrajectoryWriter,
        storage_url: str,
    ) -> None:
        """`job` has the controller's paths, and each of `rank_jobs` those of one rank's node."""
        super().__init__(workers, version)
        self._rank_nodes = rank_nodes
        self._rank_jobs = rank_jobs
        self._policy_folder = job.folder
        self._profile_steps = config.profile_steps
        self._trajectories = trajectories
        self._storage_url = storage_url

    async def step(self, step: int, data: Sequence[Group]) -> StepReport:
        episodes = ray.put(await self._trajectories.pack({ref.episode for group in data for ref in group}))
        await asyncio.gather(*(answer(node.take_episodes.remote(episodes), _NAME) for node in self._rank_nodes))
        report = await super().step(step, data)
        if step in self._profile_steps:
            await self._collect_profiles()
        return report

    async def publish(self, step: int) -> Version:
        version = await super().publish(step)
        await self.collect_weights()
        return version

    async def snapshot(self) -> Version:
        version = await super().snapshot()
        await self.collect_weights()
        return version

    def save(self, folder: Path) -> Awaitable[object]:
        """Write the checkpoint to run storage. `folder` gets only a pointer to it."""
        name = secrets.token_hex(8)
        url = f"{self._storage_url}/checkpoints/{name}"
        point_to(folder, url)
        rank_folders = [job.folder.run.checkpoints / name for job in self._rank_jobs]
        written = self._workers.call_each([SaveRequest(folder=path) for path in rank_folders], NoneType)

        async def upload() -> None:
            await written
            uploads = [
                answer(node.hand_over_checkpoint.remote(path, url), _NAME)
                for node, path in zip(self._rank_nodes, rank_folders, strict=True)
            ]
            checksums: dict[str, str] = {}
            for rank_checksums in await asyncio.gather(*uploads):
                checksums |= rank_checksums
            point_to(folder, url, checksums)

        return upload()

    async def collect_weights(self) -> None:
        """Move what the first rank has published into the controller's weight store, by way of run storage."""
        transit = f"{self._storage_url}/transit"
        store = WeightStore.of(self._policy_folder)
        store.folder.mkdir(parents=True, exist_ok=True)
        for name in await answer(self._rank_nodes[0].hand_over_weights.remote(transit), _NAME):
            with atomically(store.folder / name) as draft:
                await asyncio.to_thread(storage.download, f"{transit}/{name}", draft)
            await asyncio.to_thread(storage.delete, f"{transit}/{name}")

    async def _collect_profiles(self) -> None:
        self._policy_folder.profiles.mkdir(parents=True, exist_ok=True)
        for node in self._rank_nodes:
            traces = await answer(node.hand_over_profiles.remote(), _NAME)
            for name, trace in traces.items():
                await asyncio.to_thread((self._policy_folder.profiles / name).write_bytes, trace)


@asynccontextmanager
async def trainer_on(
    group: Any, kit: Any, config: TrainerConfig, job: TrainJob, shard: TrajectoryWriter, url: str, place_timeout: float
) -> AsyncIterator[Trainer]:
    """Run a trainer in a placement group for the length of the block. `url` is the run's place in run storage."""
    await placed(group, _NAME, place_timeout)
    async with AsyncExitStack() as stack:
        checkpoint = await stack.enter_async_context(_checkpoint_in_storage(job, url))
        rank_nodes = []
        for bundle in range(config.ranks):
            rank_nodes.append(await stack.enter_async_context(actor(RankNode, kit, in_bundle(group, bundle))))
        places = {node: await answer(node.place.remote(), _NAME) for node in rank_nodes}
        rank_nodes.sort(key=lambda node: (places[node].node, places[node].gpus))  # Neighbors split a layer.
        for rank, node in enumerate(rank_nodes):
            await stack.enter_async_context(started(node, f"{_NAME}'s rank {rank}", rank, config.env))

        first = places[rank_nodes[0]]
        starts = start_requests(config, job, f"tcp://{first.address}:{first.free_port}", own_gpus=True)
        records = _store_records(job)
        staging = [
            answer(node.stage.remote(start, records, checkpoint), _NAME)
            for node, start in zip(rank_nodes, starts, strict=True)
        ]
        starts = await asyncio.gather(*staging)
        workers = WorkerGroup([RayTransport(node) for node in rank_nodes])
        await workers.start(starts)
        await asyncio.gather(*(answer(node.drop_checkpoint.remote(), _NAME) for node in rank_nodes))

        trainer = RayTrainer(
            workers,
            await workers.call(VersionRequest(), Version),
            rank_nodes=rank_nodes,
            rank_jobs=[start.job for start in starts],
            job=job,
            config=config,
            trajectories=shard,
            storage_url=url,
        )
        await trainer.collect_weights()
        yield trainer


@asynccontextmanager
async def _checkpoint_in_storage(job: TrainJob, url: str) -> AsyncIterator[RemoteCheckpoint | None]:
    """Yield the job's checkpoint in run storage. One that was made on one machine is copied there for the block."""
    if job.checkpoint is None:
        yield None
        return
    stored = stored_at(Path(job.checkpoint))
    if stored is not None:
        yield stored
        return
    copy = f"{url}/{secrets.token_hex(8)}"
    try:
        await asyncio.to_thread(storage.upload_folder, Path(job.checkpoint), copy)
        yield RemoteCheckpoint(copy, owner="")
    finally:
        await asyncio.to_thread(storage.delete, copy)


def _store_records(job: TrainJob) -> dict[str, bytes]:
    """Read what a rank needs of the weight store: the job's version, the newest one, and any adapter's record."""
    store = WeightStore.of(job.folder)
    numbers = {job.version, *store.numbers()[-1:]}
    paths = [*map(store.record, numbers), store.folder / "adapter.json"]
    return {path.name: path.read_bytes() for path in paths if path.exists()}
