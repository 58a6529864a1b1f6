"""A client of an engine's sidecar, which `longrein engine` runs: it finds the engine, and hands it weights."""

import asyncio
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from longrein.engines.apis import CLIENTS
from longrein.engines.clients.base import EngineApi, EngineClient
from longrein.engines.config import KEY_VARIABLE
from longrein.engines.failed_proof import WrongWeights
from longrein.engines.weight_sync.parts import (
    PART_GONE_STATUS,
    TRANSFER_FAILED_STATUS,
    PartGone,
    PullRequest,
    TransferFailed,
)
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.codec import CorruptWeights

CORRUPT_WEIGHTS_STATUS = 422
WRONG_WEIGHTS_STATUS = 424
_QUICK_CALL_SECONDS = 60
"""The time-out of calls that move no weights."""
_READY_POLL_SECONDS = 0.1


class SidecarStatus(msgspec.Struct, kw_only=True):
    """A sidecar's answer to `GET /status`."""

    api: EngineApi
    engine_port: int
    boot: str
    """A random name that is another after each restart."""
    ready: bool = False
    """Whether the engine has loaded its model."""
    staged: str | None = None
    """The checksum of the slot's copy, or None if it has none yet."""
    loaded: str | None = None
    """The checksum of what the engine holds, or None while that is the model it started with."""


class SidecarClient:
    """A client of the sidecar that runs beside an engine on one node, and keeps a copy of its weights."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str, slot: str = "") -> None:
        self.url = url.rstrip("/")
        self._session = session
        self._key = key
        self._slot = slot

    def for_slot(self, name: str, session: aiohttp.ClientSession) -> "SidecarClient":
        """Return a client of the same sidecar, for one of several adapters. Each slot has versions of its own."""
        return SidecarClient(session, self.url, self._key, name)

    async def status(self) -> SidecarStatus:
        """Ask whether the engine is ready, and which weights are staged."""
        return msgspec.convert(await self._call("GET", "/status", timeout=_QUICK_CALL_SECONDS), SidecarStatus)

    async def engine(self) -> EngineClient:
        """Wait until the engine has loaded, and return a client of it. If it never does, the sidecar ends the wait."""
        status = await self.status()
        while not status.ready:
            await asyncio.sleep(_READY_POLL_SECONDS)
            status = await self.status()
        url = URL(self.url).with_port(status.engine_port)
        return CLIENTS[status.api](self._session, str(url), self._key)

    async def stage(self, version: Version, path: Path, url: str | None = None) -> None:
        """Send a delta or a snapshot for the sidecar's copy. The engine goes on serving.

        With `url`, the sidecar fetches the file from there. It refuses one that does not give the version's checksum.
        """
        route = "/weights/delta" if path.suffix == ".delta" else "/weights/snapshot"
        query = {"checksum": version.checksum}
        if url is not None:
            await self._call("PUT", route, query | {"url": url})
            return
        with path.open("rb") as file:
            await self._call("PUT", route, query, file)

    async def pull(self, request: PullRequest) -> None:
        """Have the sidecar fetch a delta from the trainer's ranks, as `stage` would send it."""
        await self._call("POST", "/weights/pull", data=msgspec.json.encode(request))

    async def load(self, version: Version, *, keep_kv: bool = False) -> float:
        """Have the engine load the staged weights, and prove that it did. Returns the seconds for which it paused."""
        query = {"version": str(version.number), "checksum": version.checksum, "keep_kv": str(keep_kv)}
        answer = await self._call("POST", "/weights/load", query)
        return float(answer["pause_seconds"])

    async def load_adapter(self, version: Version, name: str, adapter: LoRAMetadata, keep: int) -> None:
        """Have the engine load the staged weights as the adapter `name`. All but the newest `keep` are unloaded."""
        query = {"version": str(version.number), "checksum": version.checksum, "name": name, "keep": str(keep)}
        await self._call("POST", "/weights/adapter", query, msgspec.json.encode(adapter))

    async def drop(self) -> None:
        """Unload this slot's adapters."""
        await self._call("DELETE", "/weights", timeout=_QUICK_CALL_SECONDS)

    async def _call(
        self,
        method: str,
        route: str,
        query: dict[str, str] | None = None,
        data: Any = None,
        timeout: float | None = None,
    ) -> Any:
        headers = {"authorization": f"Bearer {self._key}"}
        params = (query or {}) | {"slot": self._slot}
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(method, self.url + route, params=params, data=data, headers=headers) as response,
            ):
                if response.status == 200:
                    return await response.json()
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LongreinError(f"No `longrein engine` answers at {self.url}: {error}") from error
        raise self._error_for(route, response.status, text)

    def _error_for(self, route: str, status: int, text: str) -> LongreinError:
        if status == 401:
            return LongreinError(f"{self.url} refused our key. Set {KEY_VARIABLE} to the key that it has.")
        if status == 404:
            return LongreinError(f"{self.url} is not a `longrein engine`, which is what engine.url must name.")
        if status == WRONG_WEIGHTS_STATUS:
            return WrongWeights(msgspec.json.decode(text)["detail"])
        if status == PART_GONE_STATUS:
            return PartGone(text)
        if status == TRANSFER_FAILED_STATUS:
            return TransferFailed(msgspec.json.decode(text)["detail"])
        message = f"The engine host at {self.url} answered {route} with {status}: {text[:500]}"
        if status == CORRUPT_WEIGHTS_STATUS:
            return CorruptWeights(message)
        return LongreinError(message)
