"""The controller's side of a trainer on a Ray cluster.

Calls reach the ranks through the same `WorkerGroup` as on one machine, with `RayTransport` in place of a socket. The
nodes share no disk, so `RayTrainer` moves the files: episodes in, and weights and checkpoints out.
"""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import NoneType

from msgspec.structs import replace
from typing_extensions import override

from longrein.orchestrator.checkpoints import RemoteCheckpoint, point_to, stored_at
from longrein.orchestrator.launchers.ray.actors import ActorClient, ActorFactory, part_name
from longrein.orchestrator.launchers.ray.downloads import ModelDownloads, ModelRequest
from longrein.orchestrator.launchers.ray.placement import Reservation
from longrein.orchestrator.launchers.ray.rank import RankActor, RankActorSpec
from longrein.orchestrator.launchers.ray.steps import StepSender
from longrein.orchestrator.launchers.ray.waiting import waiting_for
from longrein.runtime import storage
from longrein.runtime.files import atomically
from longrein.runtime.processes import background_task
from longrein.runtime.remote_folder import RemoteFolder
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import (
    SaveRequest,
    SenderAddressesRequest,
    SharesRequest,
    StepReport,
    TrainJob,
    VersionRequest,
)
from longrein.trainer.rpc import StartRequest, WorkerReply
from longrein.trainer.shares import StepShare
from longrein.trainer.worker_group import WorkerGroup, start_requests
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import Group
from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.store import WeightStore


class RayTransport:
    """A `RankTransport` to a rank on any node, through the actor that owns it."""

    def __init__(self, rank_actor: ActorClient) -> None:
        self._rank_actor = rank_actor
        self._request_numbers = itertools.count()

    def send(self, request: bytes) -> Awaitable[WorkerReply]:
        """Pass a request to the rank's actor, and return its reply."""
        return self._rank_actor.call("send", next(self._request_numbers), request)

    async def lost(self) -> None:
        """Wait until the rank is gone."""
        with suppress(LongreinError):
            await self._rank_actor.wait_for_failure()


class RayTrainer(Trainer):
    """A trainer whose ranks see none of the controller's files."""

    def __init__(
        self,
        workers: WorkerGroup,
        version: Version,
        sender_addresses: Sequence[bytes],
        *,
        rank_actors: list[ActorClient],
        rank_jobs: list[TrainJob],
        job: TrainJob,
        config: TrainerConfig,
        steps: StepSender,
        storage_url: str,
    ) -> None:
        """`job` has the controller's paths, and each of `rank_jobs` those of one rank's node."""
        super().__init__(workers, version, sender_addresses)
        self._rank_actors = rank_actors
        self._rank_jobs = rank_jobs
        self._policy_folder = job.folder
        self._profile_steps = config.profile_steps
        self._steps = steps
        self._storage_url = storage_url
        self._collecting = asyncio.Lock()
        self._awaited_collections = asyncio.Queue[None]()
        """It has an item for each version whose files are still to be collected."""

    @override
    async def step(self, step: int, data: Sequence[Group]) -> StepReport:
        await self._steps.send(data)
        report = await super().step(step, data)
        if step in self._profile_steps:
            await self._collect_profiles()
        return report

    @override
    async def _note_version(self, stored: Awaitable[Version]) -> Version:
        version = await stored
        # Engines get the version from the ranks before its files are here. The record keeps its number from reuse.
        await asyncio.to_thread(WeightStore.of(self._policy_folder).add, version)
        self._awaited_collections.put_nowait(None)
        self.version = version
        return version

    @override
    async def snapshot(self) -> Version:
        version = await super().snapshot()
        await self.wait_until_stored()
        return version

    @override
    async def wait_until_stored(self) -> None:
        await self._awaited_collections.join()

    async def keep_collecting_weights(self) -> None:
        """Collect each version's files once it has been published, until this is cancelled."""
        while True:
            await self._awaited_collections.get()
            await self.collect_weights()
            self._awaited_collections.task_done()

    def save(self, folder: Path) -> Awaitable[object]:
        """Write the checkpoint to run storage. `folder` gets only a pointer to it."""
        name = secrets.token_hex(8)
        url = f"{self._storage_url}/checkpoints/{name}"
        point_to(folder, url)
        rank_folders = [job.folder.run.checkpoints / name for job in self._rank_jobs]
        written = self._workers.call_each([SaveRequest(folder=path) for path in rank_folders], NoneType)

        async def upload() -> None:
            await written
            await self.collect_weights()  # A snapshot is written after its version has been collected.
            uploads = [
                actor.call("hand_over_checkpoint", path, url)
                for actor, path in zip(self._rank_actors, rank_folders, strict=True)
            ]
            checksums: dict[str, str] = {}
            for rank_checksums in await asyncio.gather(*uploads):
                checksums |= rank_checksums
            point_to(folder, url, checksums)

        return upload()

    async def collect_weights(self) -> None:
        """Move what the first rank has published into the controller's weight store, by way of run storage."""
        transit = f"{self._storage_url}/transit/{self._policy_folder.id}"
        store = WeightStore.of(self._policy_folder)
        store.folder.mkdir(parents=True, exist_ok=True)
        async with self._collecting:
            for name in await self._rank_actors[0].call("hand_over_weights", transit):
                with atomically(store.folder / name) as draft:
                    await asyncio.to_thread(storage.download, f"{transit}/{name}", draft)
                await asyncio.to_thread(storage.delete, f"{transit}/{name}")

    async def _collect_profiles(self) -> None:
        self._policy_folder.profiles.mkdir(parents=True, exist_ok=True)
        for actor in self._rank_actors:
            traces = await actor.call("hand_over_profiles")
            for name, trace in traces.items():
                await asyncio.to_thread((self._policy_folder.profiles / name).write_bytes, trace)


@asynccontextmanager
async def ray_trainer(
    actors: ActorFactory,
    downloads: ModelDownloads,
    reservation: Reservation,
    config: TrainerConfig,
    job: TrainJob,
    *,
    trajectories: TrajectoryWriter,
    storage_url: str,
) -> AsyncIterator[Trainer]:
    """Run a trainer with one rank in each bundle, and yield it once they have loaded the model.

    `job` names its models as the config does, since each node fetches its own copy.
    """
    await reservation.wait_until_placed()
    async with (
        _checkpoint_in_storage(job, storage_url) as checkpoint,
        _running_ranks(actors, reservation, config, job) as rank_actors,
    ):
        rank_jobs = await _stage(rank_actors, downloads, config, replace(job, checkpoint_source=checkpoint))
        workers = WorkerGroup([RayTransport(actor) for actor in rank_actors])
        async with waiting_for(f"the {reservation.name}'s ranks to join each other and load the model"):
            await workers.start(await _start_requests(rank_actors, config, rank_jobs))
        await asyncio.gather(*(actor.call("drop_checkpoint") for actor in rank_actors))
        shares = await workers.call(SharesRequest(), list[StepShare])

        trainer = RayTrainer(
            workers,
            await workers.call(VersionRequest(), Version),
            await workers.call(SenderAddressesRequest(), list[bytes]),
            rank_actors=rank_actors,
            rank_jobs=rank_jobs,
            job=job,
            config=config,
            steps=await StepSender.connect(trajectories, rank_actors, shares),
            storage_url=storage_url,
        )
        await trainer.collect_weights()
        async with background_task(trainer.keep_collecting_weights()):
            yield trainer


async def _stage(
    rank_actors: list[ActorClient], downloads: ModelDownloads, config: TrainerConfig, job: TrainJob
) -> list[TrainJob]:
    """Bring each node what its ranks will load, and return each rank's job with the paths of its node."""
    request = ModelRequest(name=job.model, dequantize=True, quantization=config.quantization)
    models = await downloads.fetch(rank_actors, request)
    jobs = [replace(job, model=str(folder)) for folder in models]
    if job.teacher is not None:
        teachers = await downloads.fetch(rank_actors, ModelRequest(name=job.teacher, dequantize=True))
        jobs = [replace(rank_job, teacher=str(folder)) for rank_job, folder in zip(jobs, teachers, strict=True)]
    records = _store_records(job)
    start_id = secrets.token_hex(8)
    pairs = zip(rank_actors, jobs, strict=True)
    return list(await asyncio.gather(*(actor.call("stage", rank_job, records, start_id) for actor, rank_job in pairs)))


async def _start_requests(
    rank_actors: list[ActorClient], config: TrainerConfig, rank_jobs: list[TrainJob]
) -> list[StartRequest[TrainJob]]:
    """Make each rank's start request. The port for the rendezvous is chosen last, as nothing holds it until then."""
    first_rank = await rank_actors[0].locate()
    starts = start_requests(config, rank_jobs[0], f"tcp://{first_rank.address}:{first_rank.free_port}", own_gpus=True)
    tables = await asyncio.gather(*(actor.call("relocate", starts[0].config) for actor in rank_actors))
    return [replace(start, job=job, config=table) for start, job, table in zip(starts, rank_jobs, tables, strict=True)]


@asynccontextmanager
async def _running_ranks(
    actors: ActorFactory, reservation: Reservation, config: TrainerConfig, job: TrainJob
) -> AsyncIterator[list[ActorClient]]:
    """Start a rank's process in each bundle, and yield their actors in the order of the ranks."""
    async with AsyncExitStack() as stack:
        unranked = []
        for placement in reservation.placements():
            unranked.append(await stack.enter_async_context(actors.create(RankActor, placement, reservation.name)))
        async with waiting_for(f"Ray to start the {reservation.name}'s actors"):
            locations = {actor: await actor.locate() for actor in unranked}
        # Neighboring ranks split a layer, so they should be on one node.
        unranked.sort(key=lambda actor: (locations[actor].node_id, locations[actor].gpu_ids))
        ranked = []
        for rank, actor in enumerate(unranked):
            rank_actor = ActorClient(handle=actor.handle, name=part_name(f"trainer's rank {rank}", job.folder))
            spec = RankActorSpec(policy=job.folder, rank=rank, env=config.env)
            await rank_actor.call("take_cpu_share", config.ranks // config.processes)
            await stack.enter_async_context(rank_actor.serving(spec))
            ranked.append(rank_actor)
        yield ranked


@asynccontextmanager
async def _checkpoint_in_storage(job: TrainJob, url: str) -> AsyncIterator[RemoteFolder | None]:
    """Yield the job's checkpoint in run storage. One that was made on one machine is copied there for the block."""
    if job.checkpoint is None:
        yield None
        return
    stored = stored_at(Path(job.checkpoint))
    if stored is not None:
        yield stored.files
        return
    copy = f"{url}/{secrets.token_hex(8)}"
    try:
        await asyncio.to_thread(storage.upload_folder, Path(job.checkpoint), copy)
        yield RemoteCheckpoint(copy, owner="").files
    finally:
        await asyncio.to_thread(storage.delete, copy)


def _store_records(job: TrainJob) -> dict[str, bytes]:
    """Read what a rank needs of the weight store: the job's version, the newest one, and any adapter's record."""
    store = WeightStore.of(job.folder)
    numbers = {job.version, *store.numbers()[-1:]}
    paths = [*map(store.record, numbers), store.folder / "adapter.json"]
    return {path.name: path.read_bytes() for path in paths if path.exists()}
