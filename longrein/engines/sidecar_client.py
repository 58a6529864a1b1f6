"""The other end of `longrein engine`: finds its engine, and hands it weights."""

import asyncio
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from longrein.engines.apis import CLIENTS
from longrein.engines.clients.base import EngineClient
from longrein.engines.config import KEY_VARIABLE
from longrein.engines.proof import WrongWeights
from longrein.engines.sidecar import WRONG_WEIGHTS_STATUS, HostStatus
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.codec import CorruptWeights

_STATUS_SECONDS = 60


class SidecarClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str, slot: str = "") -> None:
        self.url = url.rstrip("/")
        self._session = session
        self._key = key
        self._slot = slot

    def slot(self, name: str) -> "SidecarClient":
        """The same host, for one of several adapters that its engine samples. Each has versions of its own."""
        return SidecarClient(self._session, self.url, self._key, name)

    async def status(self) -> HostStatus:
        return msgspec.convert(await self._call("GET", "/status", seconds=_STATUS_SECONDS), HostStatus)

    async def engine(self) -> EngineClient:
        """Waits until the engine has loaded. The host gives up, and so ends the wait, if it never does."""
        while not (status := await self.status()).ready:
            await asyncio.sleep(0.1)
        return CLIENTS[status.api](self._session, str(URL(self.url).with_port(status.engine_port)), self._key)

    async def stage(self, version: Version, path: Path, url: str | None = None) -> None:
        """Sends a delta or a snapshot, or only the URL of a copy of it. The engine goes on serving."""
        route, query = f"/weights/{'delta' if path.suffix == '.delta' else 'snapshot'}", {"checksum": version.checksum}
        if url is not None:
            await self._call("PUT", route, query | {"url": url})
            return
        with path.open("rb") as file:
            await self._call("PUT", route, query, file)

    async def load(self, version: Version, *, keep_kv: bool = False) -> float:
        """Has the engine take what is staged. Returns the pause in seconds."""
        query = {"version": str(version.number), "checksum": version.checksum, "keep_kv": str(keep_kv)}
        return float((await self._call("POST", "/weights/load", query))["pause_seconds"])

    async def load_adapter(self, version: Version, name: str, adapter: LoRAMetadata, keep: int) -> None:
        query = {"version": str(version.number), "checksum": version.checksum, "name": name, "keep": str(keep)}
        await self._call("POST", "/weights/adapter", query, msgspec.json.encode(adapter))

    async def drop(self) -> None:
        """Unloads this slot's adapters."""
        await self._call("DELETE", "/weights", seconds=_STATUS_SECONDS)

    async def _call(
        self, method: str, route: str, query: dict[str, str] | None = None, data: Any = None, seconds: float = 0
    ) -> Any:
        headers = {"authorization": f"Bearer {self._key}"}
        query = (query or {}) | {"slot": self._slot}
        try:
            async with (
                asyncio.timeout(seconds or None),
                self._session.request(method, self.url + route, params=query, data=data, headers=headers) as reply,
            ):
                if reply.status == 200:
                    return await reply.json()
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LongreinError(f"No `longrein engine` answers at {self.url}: {error}") from error
        if reply.status == 401:
            raise LongreinError(f"{self.url} refused our key. Set {KEY_VARIABLE} to the key that it has.")
        if reply.status == WRONG_WEIGHTS_STATUS:
            raise WrongWeights(msgspec.json.decode(text)["detail"])
        if reply.status == 404:
            raise LongreinError(f"{self.url} is not a `longrein engine`, which is what engine.url must name.")
        kind = CorruptWeights if reply.status == 422 else LongreinError
        raise kind(f"The engine host at {self.url} answered {route} with {reply.status}: {text[:500]}")
