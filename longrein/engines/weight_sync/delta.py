"""The default transport: each sidecar fetches a version's delta from the ranks, or else is sent the store's."""

import asyncio
import secrets
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from pydantic import PositiveFloat
from typing_extensions import override

from longrein.config.base import Timeout
from longrein.engines.weight_sync.base import (
    EngineReplica,
    ReceiverContext,
    SenderContext,
    TakeSnapshot,
    TrainerLink,
    WeightReceiver,
    WeightSender,
    WeightSync,
    WeightUpdate,
)
from longrein.engines.weight_sync.parts import PARTS_KEPT, PartGone, PullRequest, RankAddress, TransferFailed
from longrein.runtime import storage
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.codec import CorruptWeights

if TYPE_CHECKING:
    from longrein.engines.sidecar_client import SidecarClient

_UPLOADS_KEPT = 8
_FAILED_PULLS = 2
"""After so many failures in a row, a sidecar stops trying the ranks. Behind a firewall, each costs a time-out."""


class DeltaWeightSync(WeightSync):
    """Engine hosts fetch each version's changes from the trainer's ranks, by HTTP.

    With `engine.url` or `engine.weights_url`, they get the weight store's files, as an engine that catches up does.
    """

    timeout: Timeout[PositiveFloat] = 60
    """Seconds that a host may take to fetch a version's changes from the ranks, before it gets them from the store."""

    @override
    def sender(self, context: SenderContext) -> WeightSender:
        from longrein.engines.weight_sync.part_server import PartServer

        return PartServer(context.host)

    @override
    def receiver(self, context: ReceiverContext) -> WeightReceiver:
        return DeltaReceiver(context, self.timeout)


class DeltaReceiver(WeightReceiver):
    """The engines' half of `DeltaWeightSync`. It also serves adapters that no trainer publishes, from their store.

    A sidecar gets each delta that it lacks from the first of three sources that works: the ranks, the store, and a
    fresh snapshot that the trainer is asked for. It takes a delta whole or not at all, so a failure changes nothing.
    """

    def __init__(self, context: ReceiverContext, timeout: float = 60) -> None:
        super().__init__(context)
        self._timeout = timeout
        # An engine that someone else runs may be on a network from which the ranks cannot be reached.
        self._pulls = not context.engine.url and not context.engine.weights_url
        self._store = context.store
        self._uploads = _Uploads(context.engine.weights_url) if context.engine.weights_url else None
        pausing_at_once = context.engine.engine_count
        if context.max_staleness > 0:  # Episodes run during an update, so most engines must go on serving.
            pausing_at_once = max(1, pausing_at_once // 4)
        self._may_pause = asyncio.Semaphore(pausing_at_once)
        self._repairs: dict[TakeSnapshot, asyncio.Future[Version]] = {}
        """The snapshot that each trainer is taking. One that has been lost may never answer."""
        self._longest_pause = 0.0
        self._resyncs = 0
        self._failed_pulls = Counter[tuple[str, TrainerLink]]()
        """How often in a row each sidecar, by its URL, has failed to fetch from a trainer."""

    @override
    async def prepare(self, engine: EngineReplica, update: WeightUpdate) -> Version:
        version = update.version
        while True:
            staging = [self._stage(sidecar, replace(update, version=version)) for sidecar in engine.sidecars]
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
        metrics["weights/resyncs"] = self._resyncs
        self._longest_pause = 0.0
        self._resyncs = 0
        return metrics

    @override
    async def close(self) -> None:
        for repair in self._repairs.values():
            repair.cancel()
        if self._uploads is not None:
            await self._uploads.delete_all()

    async def _stage(self, sidecar: "SidecarClient", update: WeightUpdate) -> Version:
        """Bring one sidecar what it lacks. Returns what it then holds, which after a repair may be a later version."""
        version = update.version
        try:
            status = await sidecar.status()
            held = status.staged
            if self._pulls and update.trainer is not None:
                held = await self._pull(sidecar, version, held, update.trainer)
            if held != version.checksum:
                if update.trainer is not None:
                    await update.trainer.wait_until_stored()
                await self._send(sidecar, version, held)
        except (CorruptWeights, FileNotFoundError) as error:
            log.warning(f"Version {version.number} did not reach {sidecar.url}, which gets a fresh snapshot: {error}")
            self._resyncs += 1
            version = await self._repair(update.take_snapshot)
            await self._send(sidecar, version, held=None)
        return version

    async def _pull(
        self, sidecar: "SidecarClient", version: Version, held: str | None, trainer: TrainerLink
    ) -> str | None:
        """Have a sidecar fetch from the ranks as much as it can. Returns the checksum of what it then holds."""
        route = (sidecar.url, trainer)
        if self._failed_pulls[route] >= _FAILED_PULLS:
            self._resyncs += 1
            return held
        ranks = [msgspec.json.decode(address, type=RankAddress) for address in trainer.addresses]
        for intermediate in self._recent_versions_after(held, version):
            request = PullRequest(
                number=intermediate.number, checksum=intermediate.checksum, ranks=ranks, timeout=self._timeout
            )
            try:
                await sidecar.pull(request)
            except PartGone:
                break
            except (TransferFailed, CorruptWeights) as error:
                log.warning(f"{sidecar.url} gets version {intermediate.number} from the store, not the ranks. {error}")
                self._resyncs += 1
                self._failed_pulls[route] += 1
                if self._failed_pulls[route] == _FAILED_PULLS:
                    log.warning(f"{sidecar.url} uses the store from now on. Check that it can reach the ranks' ports.")
                break
            del self._failed_pulls[route]
            held = intermediate.checksum
        return held

    def _recent_versions_after(self, held: str | None, version: Version) -> list[Version]:
        """List the versions that lead from the checksum `held` to this one, or none if the ranks keep too few."""
        versions: list[Version] = []
        while version.checksum != held:
            if version.parent is None or len(versions) == PARTS_KEPT:
                return []
            versions.insert(0, version)
            version = self._store.version(version.parent)
        return versions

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
