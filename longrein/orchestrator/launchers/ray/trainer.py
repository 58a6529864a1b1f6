"""The trainer on a cluster. Each rank works in a run folder of its own, which its actor fills and empties."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from filelock import FileLock
from msgspec.structs import replace

from longrein.models.files import ModelFiles
from longrein.orchestrator.checkpoints import Stored, point_to, stored_at
from longrein.orchestrator.launchers.ray.actors import ServiceActor, actor, answer, in_bundle, placed, started
from longrein.runtime import storage
from longrein.runtime.checksums import seal
from longrein.runtime.files import atomically, remove
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import Metrics
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import Evaluate, Request, Save, Start, Step, TrainJob, WorkerReply
from longrein.trainer.worker_group import Trainer, rank_process
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.dequantize import dequantized
from longrein.weights.store import WeightStore

_NAME = "trainer"


class RankNode(ServiceActor):
    async def open(self, stack: AsyncExitStack, *arguments: Any) -> None:
        rank, env = arguments
        self._run = RunFolder(self.folder / f"rank-{rank}")
        remove(self._run.path)
        stack.callback(remove, self._run.path)
        self._run.scratch.mkdir(parents=True)
        self._store = WeightStore(self._run.weights)
        cards = [name for name, own in psutil.net_if_addrs().items() if self.address in (a.address for a in own)]
        env = dict.fromkeys(["GLOO_SOCKET_IFNAME"] if cards else [], "".join(cards[:1])) | env
        log = self.folder / "logs" / f"trainer-{rank}.log"
        self._channel = await stack.enter_async_context(rank_process(log, env))

    async def begin(self, start: Start, records: dict[str, bytes], checkpoint: Stored | None) -> WorkerReply:
        """The job names models as the config does."""
        job = start.job
        self._store.folder.mkdir(parents=True)
        for name, record in records.items():
            (self._store.folder / name).write_bytes(record)
        self._handed_over = set(records)
        model, teacher = [
            await asyncio.to_thread(_folder_of, name) if name else None for name in (job.model, job.teacher)
        ]
        saved = str(await asyncio.to_thread(self._fetch, checkpoint)) if checkpoint else None
        job = replace(job, run_dir=str(self._run.path), model=model, teacher=teacher, checkpoint=saved)
        config = json.dumps(self.localised(json.loads(start.config)))
        return await self._channel.ask(replace(start, job=job, config=config))

    def _fetch(self, checkpoint: Stored) -> Path:
        """Once for the ranks of a node."""
        saved = self.folder / "resumed" / checkpoint.url.rpartition("/")[2]
        with FileLock(self.folder / "resumed.lock"):
            if not saved.exists():
                remove(saved.parent)
                with atomically(saved) as draft:
                    checkpoint.download(draft)
        return saved

    async def drop_checkpoint(self) -> None:
        with FileLock(self.folder / "resumed.lock"):
            remove(self.folder / "resumed")

    async def take_episodes(self, shard: bytes) -> None:
        self._run.trajectories.mkdir(exist_ok=True)
        (self._run.trajectories / "step.sqlite").write_bytes(shard)

    async def ask(self, request: Request) -> WorkerReply:
        if not isinstance(request, Save):
            return await self._channel.ask(request)
        (folder := self._run.checkpoints / secrets.token_hex(4)).mkdir(parents=True)
        saved = await self._channel.ask(Save(str(folder)))
        checksums = await asyncio.to_thread(seal, folder)
        await asyncio.to_thread(storage.upload_folder, folder, request.folder)
        remove(folder)
        return replace(saved, checksums=checksums)

    async def hand_over_profiles(self) -> dict[str, bytes]:
        traces = {path.name: path.read_bytes() for path in self._run.profiles.glob("*")}
        remove(self._run.profiles)
        return traces

    async def hand_over_weights(self, url: str) -> list[str]:
        """The store's new files, with the records last. Only those stay here."""
        new = [path for path in self._store.folder.iterdir() if path.name not in self._handed_over]
        for path in new:
            await asyncio.to_thread(storage.upload, path, f"{url}/{path.name}")
            self._handed_over.add(path.name) if path.suffix == ".json" else path.unlink()
        return sorted((path.name for path in new), key=lambda name: (name[0].isdigit(), name.endswith(".json")))


def _folder_of(name: str) -> str:
    return str(dequantized(ModelFiles.find(name, weights=True)).folder)


class _Channel:
    def __init__(self, handle: Any, records: dict[str, bytes], checkpoint: Stored | None) -> None:
        self._handle, self._records, self._checkpoint = handle, records, checkpoint

    def ask(self, request: Start | Request) -> Awaitable[WorkerReply]:
        if isinstance(request, Start):
            return answer(self._handle.begin.remote(request, self._records, self._checkpoint), _NAME)
        return answer(self._handle.ask.remote(request), _NAME)

    async def lost(self) -> None:
        with suppress(LongreinError):
            await answer(self._handle.failure.remote(), _NAME)


class _ClusterTrainer(Trainer):
    def __init__(
        self,
        handles: list[Any],
        channels: list[_Channel],
        run: RunFolder,
        shard: TrajectoryWriter,
        url: str,
        profiled: list[int],
    ) -> None:
        super().__init__(channels)
        self._handles, self._store, self._shard, self._url = handles, WeightStore(run.weights), shard, url
        self._profiles, self._profiled = run.profiles, profiled

    async def learn(self, request: Step | Evaluate) -> Metrics:
        assert isinstance(request, Step)
        episodes = ray.put(await self._shard.pack({member.episode for group in request.groups for member in group}))
        await asyncio.gather(*(answer(handle.take_episodes.remote(episodes), _NAME) for handle in self._handles))
        metrics = await super().learn(request)
        for handle in self._handles if request.step in self._profiled else ():
            self._profiles.mkdir(exist_ok=True)
            for name, trace in (await answer(handle.hand_over_profiles.remote(), _NAME)).items():
                await asyncio.to_thread((self._profiles / name).write_bytes, trace)
        return metrics

    def save(self, folder: Path) -> Awaitable[object]:
        point_to(folder, url := f"{self._url}/checkpoints/{secrets.token_hex(8)}")
        asked = [channel.ask(Save(url)) for channel in self._channels]

        async def note_checksums() -> None:
            answers = await asyncio.gather(*asked)
            point_to(folder, url, {name: checksum for each in answers for name, checksum in each.checksums.items()})

        return note_checksums()

    async def _version(self, asked: Awaitable[WorkerReply]) -> Version:
        version, transit = await super()._version(asked), f"{self._url}/transit"
        self._store.folder.mkdir(parents=True, exist_ok=True)
        for name in await answer(self._handles[0].hand_over_weights.remote(transit), _NAME):
            with atomically(self._store.folder / name) as draft:
                await asyncio.to_thread(storage.download, f"{transit}/{name}", draft)
            await asyncio.to_thread(storage.delete, f"{transit}/{name}")
        return version


@asynccontextmanager
async def trainer_on(
    group: Any, kit: Any, config: TrainerConfig, job: TrainJob, shard: TrajectoryWriter, url: str, place_timeout: float
) -> AsyncIterator[Trainer]:
    await placed(group, _NAME, place_timeout)
    run = RunFolder(Path(job.run_dir))
    store = WeightStore(run.weights)
    needed = [*map(store.record, {job.version, *store.numbers()[-1:]}), store.folder / "adapter.json"]
    async with AsyncExitStack() as stack:
        checkpoint = stored_at(Path(job.checkpoint)) if job.checkpoint else None
        if job.checkpoint and checkpoint is None:  # It is from one machine.
            stack.push_async_callback(asyncio.to_thread, storage.delete, copy := f"{url}/{secrets.token_hex(8)}")
            await asyncio.to_thread(storage.upload_folder, Path(job.checkpoint), copy)
            checkpoint = Stored(copy, owner="")
        bundles = range(config.ranks)
        handles = [await stack.enter_async_context(actor(RankNode, kit, in_bundle(group, n))) for n in bundles]
        places = {handle: await answer(handle.place.remote(), _NAME) for handle in handles}
        handles.sort(key=lambda handle: (places[handle].node, places[handle].gpus))  # Neighbours split a layer.
        for rank, handle in enumerate(handles):
            await stack.enter_async_context(started(handle, f"{_NAME}'s rank {rank}", rank, config.env))
        records = {path.name: path.read_bytes() for path in needed if path.exists()}
        channels = [_Channel(handle, records, checkpoint) for handle in handles]
        trainer = _ClusterTrainer(handles, channels, run, shard, url, config.profile_steps)
        first = places[handles[0]]
        await trainer.start(config, job, f"tcp://{first.address}:{first.free_port}", own_gpus=True)
        await asyncio.gather(*(answer(handle.drop_checkpoint.remote(), _NAME) for handle in handles))
        yield trainer
