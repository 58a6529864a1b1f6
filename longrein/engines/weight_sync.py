"""Getting a version from a run's store to an engine's host."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from longrein.engines.proof import WrongWeights
from longrein.engines.sidecar_client import SidecarClient
from longrein.runtime import storage
from longrein.runtime.files import read_record, write_record
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.codec import CorruptWeights
from longrein.weights.store import WeightStore

_UPLOADS_KEPT = 8
_FAILED_PROOF, _FAILED_PROOF_FORMAT = "failed-proof.json", 1


class FailedProof(msgspec.Struct, frozen=True):
    """Why a run stopped, if an engine did not take its weights. It is kept until an engine takes that step's."""

    step: int
    cause: str
    format: int = _FAILED_PROOF_FORMAT


def failed_proof(store: WeightStore) -> FailedProof | None:
    path = store.folder / _FAILED_PROOF
    try:
        return read_record(path, FailedProof, _FAILED_PROOF_FORMAT) if path.exists() else None
    except msgspec.DecodeError as error:
        raise LongreinError(f"Cannot read {path}: {error}. Delete it.") from error


class WeightSync:
    def __init__(self, store: WeightStore, url: str | None, staleness: int = 0) -> None:
        """With a `url`, hosts fetch the files from there."""
        self.store = store
        self.adapters_kept = staleness + 2
        """SGLang loads none while it waits to unload one that a reply is using."""
        self._repair: asyncio.Future[Version] | None = None
        self._url = url and f"{url.rstrip('/')}/weights-{secrets.token_hex(4)}"
        self._uploads: dict[tuple[Path, int], str] = {}
        self._uploading = asyncio.Lock()
        self._earlier_failure = failed_proof(store)

    async def stage(self, host: SidecarClient, version: Version) -> Version:
        """Sends what the host lacks. Gives what it then holds, which after a repair may be a later version."""
        try:
            await self._send(host, version, (await host.status()).staged)
        except (CorruptWeights, FileNotFoundError) as error:
            log.warning(f"Version {version.number} did not reach {host.url}, which gets a fresh snapshot: {error}")
            if self._repair is None or self._repair.done():  # Hosts that fail together share one.
                self._repair = asyncio.ensure_future(self._snapshot())
            await self._send(host, version := await asyncio.shield(self._repair), None)
        return version

    @contextmanager
    def noting_proof(self, version: Version) -> Iterator[None]:
        """Record for the audit whether an engine takes this version within the block."""
        path = self.store.folder / _FAILED_PROOF
        try:
            yield
        except WrongWeights as error:
            self._earlier_failure = None  # So that another engine's success does not clear this one.
            write_record(path, FailedProof(version.step, str(error)))
            raise
        if self._earlier_failure and version.step >= self._earlier_failure.step:
            self._earlier_failure = None
            path.unlink(missing_ok=True)

    def trained_by(self, snapshot: Callable[[], Awaitable[Version]]) -> None:
        """`snapshot` has the trainer store its last version whole."""
        self._snapshot, self._repair = snapshot, None

    async def close(self) -> None:
        if self._repair is not None:
            self._repair.cancel()
        if self._url and self._uploads:
            await asyncio.to_thread(storage.delete, self._url)

    async def _send(self, host: SidecarClient, version: Version, held: str | None) -> None:
        for each, path in self.store.route(version.number, held):
            await host.stage(each, path, await self._uploaded(path) if self._url else None)

    async def _uploaded(self, path: Path) -> str:
        """Once for the whole fleet."""
        async with self._uploading:
            if (key := (path, path.stat().st_mtime_ns)) not in self._uploads:
                await asyncio.to_thread(storage.upload, path, url := f"{self._url}/{key[1]}-{path.name}")
                self._uploads[key] = url
            if len(self._uploads) > _UPLOADS_KEPT and (oldest := next(iter(self._uploads))) != key:
                await asyncio.to_thread(storage.delete, self._uploads.pop(oldest))
            return self._uploads[key]
