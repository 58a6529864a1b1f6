"""The default transport: the weight store's own files are sent to each engine's sidecar, which patches its copy."""

import asyncio
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import override

from longrein.engines.weight_sync.base import (
    EngineReplica,
    ReceiverContext,
    TakeSnapshot,
    WeightPublisher,
    WeightReceiver,
    WeightSync,
    WeightUpdate,
)
from longrein.runtime import storage
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.background import BackgroundPublisher
from longrein.weights.codec import CorruptWeights
from longrein.weights.publisher import PublisherContext

if TYPE_CHECKING:
    from longrein.engines.sidecar_client import SidecarClient

_UPLOADS_KEPT = 8


class DeltaWeightSync(WeightSync):
    """Each version goes to the engines as a file of the elements that changed, by HTTP or `engine.weights_url`."""

    @override
    def publisher(self, context: PublisherContext) -> WeightPublisher:
        return BackgroundPublisher(context)

    @override
    def receiver(self, context: ReceiverContext) -> WeightReceiver:
        return DeltaReceiver(context)


class DeltaReceiver(WeightReceiver):
    """The engines' half of `DeltaWeightSync`. It also serves adapters that no trainer publishes, from their store."""

    def __init__(self, context: ReceiverContext) -> None:
        super().__init__(context)
        self._store = context.store
        self._uploads = _Uploads(context.engine.weights_url) if context.engine.weights_url else None
        pausing_at_once = context.engine.engine_count
        if context.max_staleness > 0:  # Episodes run during an update, so most engines must go on serving.
            pausing_at_once = max(1, pausing_at_once // 4)
        self._may_pause = asyncio.Semaphore(pausing_at_once)
        self._repairs: dict[TakeSnapshot, asyncio.Future[Version]] = {}
        """The snapshot that each trainer is taking. One that has been lost may never answer."""
        self._longest_pause = 0.0

    @override
    async def prepare(self, engine: EngineReplica, update: WeightUpdate) -> Version:
        version = update.version
        while True:
            staging = [self._stage(sidecar, version, update.take_snapshot) for sidecar in engine.sidecars]
            staged = set(await asyncio.gather(*staging))
            version = max(staged, key=lambda candidate: candidate.number)
            if len(staged) == 1:  # Otherwise a repair took one node further, and the others must follow.
                return version

    @override
    async def activate(self, engine: EngineReplica, version: Version) -> str | None:
        adapter = self._store.adapter()
        if adapter is not None:
            return await self._load_adapter(engine, version, adapter)
        async with self._may_pause:
            await engine.announce_pause()
            keep_kv = self.context.engine.kv == "keep" and engine.serving
            pause_seconds = await engine.sidecars[0].load(version, keep_kv=keep_kv)
        self._longest_pause = max(self._longest_pause, pause_seconds)
        return None

    @override
    def take_metrics(self, version: Version) -> Metrics:
        metrics = super().take_metrics(version)
        metrics["weights/delta_bytes"] = self._store.delta(version.number).stat().st_size
        metrics["weights/pause_seconds"] = self._longest_pause
        self._longest_pause = 0.0
        return metrics

    @override
    async def close(self) -> None:
        for repair in self._repairs.values():
            repair.cancel()
        if self._uploads is not None:
            await self._uploads.delete_all()

    async def _stage(self, sidecar: "SidecarClient", version: Version, take_snapshot: TakeSnapshot) -> Version:
        """Send what one sidecar lacks. Returns what it then holds, which after a repair may be a later version."""
        try:
            status = await sidecar.status()
            await self._send(sidecar, version, held=status.staged)
        except (CorruptWeights, FileNotFoundError) as error:
            log.warning(f"Version {version.number} did not reach {sidecar.url}, which gets a fresh snapshot: {error}")
            version = await self._repair(take_snapshot)
            await self._send(sidecar, version, held=None)
        return version

    async def _repair(self, take_snapshot: TakeSnapshot) -> Version:
        """Have the trainer store a snapshot. Sidecars that fail together share one."""
        if take_snapshot not in self._repairs:
            repair = asyncio.ensure_future(take_snapshot())
            self._repairs[take_snapshot] = repair
            repair.add_done_callback(lambda _: self._repairs.pop(take_snapshot))
        return await asyncio.shield(self._repairs[take_snapshot])

    async def _send(self, sidecar: "SidecarClient", version: Version, held: str | None) -> None:
        for intermediate, path in self._store.files_to_reach(version.number, held):
            url = None
            if self._uploads is not None:
                url = await self._uploads.url_of(path)
            await sidecar.stage(intermediate, path, url)

    async def _load_adapter(self, engine: EngineReplica, version: Version, adapter: LoRAMetadata) -> str:
        """Load the version beside the older ones that replies may still be using. The engine does not pause."""
        name = f"{version.number}-{secrets.token_hex(4)}"
        # One more is kept than episodes can be using: SGLang loads none while it waits to unload one that is in use.
        keep = self.context.max_staleness + 2
        for sidecar in reversed(engine.sidecars):  # The first tells the engine, whose other nodes then need the files.
            await sidecar.load_adapter(version, name, adapter, keep)
        return name


class _Uploads:
    """The newest files of a store, copied under an fsspec URL once for all the sidecars to fetch."""

    def __init__(self, url: str) -> None:
        self._folder_url = f"{url.rstrip('/')}/weights-{secrets.token_hex(4)}"
        self._urls: dict[str, str] = {}
        """The URL of each upload by its name, oldest first."""
        self._lock = asyncio.Lock()

    async def url_of(self, path: Path) -> str:
        async with self._lock:
            name = f"{path.stat().st_mtime_ns}-{path.name}"  # A repair writes a snapshot again under its old name.
            if name not in self._urls:
                url = f"{self._folder_url}/{name}"
                await asyncio.to_thread(storage.upload, path, url)
                self._urls[name] = url
            oldest = next(iter(self._urls))
            if len(self._urls) > _UPLOADS_KEPT and oldest != name:
                await asyncio.to_thread(storage.delete, self._urls.pop(oldest))
            return self._urls[name]

    async def delete_all(self) -> None:
        if self._urls:
            await asyncio.to_thread(storage.delete, self._folder_url)
