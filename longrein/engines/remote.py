"""The other end of `longrein engine`: finds its engine and brings it to a version."""

import asyncio
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from longrein.core.errors import LongreinError
from longrein.engines.client import EngineClient
from longrein.engines.host import HostStatus
from longrein.engines.kinds import KEY_VARIABLE
from longrein.weights.store import WeightStore


class RemoteHost:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str) -> None:
        self.url = url.rstrip("/")
        self._session = session
        self._key = key
        self._engine: EngineClient | None = None

    async def status(self) -> HostStatus:
        return msgspec.convert(await self._call("GET", "/status"), HostStatus)

    async def engine(self) -> EngineClient:
        """Waits until the engine has loaded. The host gives up, and so ends the wait, if it never does."""
        while self._engine is None:
            if (status := await self.status()).ready:
                self._engine = EngineClient(self._session, str(URL(self.url).with_port(status.engine_port)), self._key)
            else:
                await asyncio.sleep(0.1)
        return self._engine

    async def update(self, store: WeightStore, number: int) -> float:
        """Sends what the host lacks of a version, then has the engine load it. Returns the pause in seconds."""
        for version, path in store.route(number, (await self.status()).staged):
            kind = "delta" if path.suffix == ".delta" else "snapshot"
            with path.open("rb") as file:
                await self._call("PUT", f"/weights/{kind}", {"checksum": version.checksum}, file)
        query = {"version": str(number), "checksum": store.version(number).checksum}
        if (adapter := store.adapter()) is None:
            return float((await self._call("POST", "/weights/load", query))["pause_seconds"])
        loaded = await self._call("POST", "/weights/adapter", query, msgspec.json.encode(adapter))
        (await self.engine()).adapter = (loaded["name"], number)
        return 0.0

    async def _call(self, method: str, route: str, query: dict[str, str] | None = None, data: Any = None) -> Any:
        headers = {"authorization": f"Bearer {self._key}"}
        try:
            async with self._session.request(
                method, self.url + route, params=query, data=data, headers=headers
            ) as reply:
                if reply.status == 200:
                    return await reply.json()
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LongreinError(f"No `longrein engine` answers at {self.url}: {error}") from error
        if reply.status == 401:
            raise LongreinError(f"{self.url} refused our key. Set {KEY_VARIABLE} to the key that it has.")
        if reply.status == 404:
            raise LongreinError(f"{self.url} is not a `longrein engine`, which is what engine.url must name.")
        raise LongreinError(f"The engine host at {self.url} answered {route} with {reply.status}: {text[:500]}")
