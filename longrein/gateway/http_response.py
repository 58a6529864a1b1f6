"""An HTTP response that is written as it is made, and that shows signs of life while it waits."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.types import Send

KEEP_ALIVE_SECONDS = 5.0
_JSON = {"content-type": "application/json"}


class Reply:
    def __init__(self, send: Send) -> None:
        self.headers: dict[str, str] = {}
        self.started = False
        self._send = send
        self._last_write = time.monotonic()

    async def start_events(self) -> None:
        await self._start(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if data or last:
            self._last_write = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def json(self, body: Any, status: int = 200) -> None:
        data = msgspec.json.encode(body)
        if not self.started:
            await self._start(status, _JSON | {"content-length": str(len(data))})
        elif status != 200:
            # It is too late for the status. A body that never ends is the one failure that every client sees.
            return await self.write(data)
        return await self.write(data, last=True)

    @contextmanager
    def kept_alive(self, event: Callable[[], bytes] | None) -> Iterator[None]:
        """Sends `event()` in each silence. A plain reply has none, and gets the white space that JSON allows."""

        async def beat() -> None:
            while True:
                if (quiet := time.monotonic() - self._last_write) < KEEP_ALIVE_SECONDS:
                    await asyncio.sleep(KEEP_ALIVE_SECONDS - quiet)
                    continue
                if not self.started:
                    await self._start(200, _JSON)
                await self.write(event() if event else b"\n")

        # Most replies are over before the timer ends, and then cost no task.
        beating: list[asyncio.Task[None]] = []
        timer = asyncio.get_running_loop().call_later(
            KEEP_ALIVE_SECONDS, lambda: beating.append(asyncio.create_task(beat()))
        )
        try:
            yield
        finally:
            timer.cancel()
            for task in beating:
                task.cancel()

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        pairs = [(name.encode(), value.encode()) for name, value in {**headers, **self.headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
