"""An HTTP response that is written as it is made, and that shows signs of life while it waits."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Send

KEEP_ALIVE_SECONDS = 5.0
_JSON = {"content-type": "application/json"}


def json_response(body: Any, status: int = 200) -> Response:
    """Make an ordinary response, for a route that answers at once."""
    return Response(msgspec.json.encode(body), status, media_type="application/json")


class ResponseStream:
    """The response to one model call: a JSON body, or server-sent events."""

    def __init__(self, send: Send) -> None:
        self.headers: dict[str, str] = {}
        self.started = False
        self._send = send
        self._last_write = time.monotonic()

    async def start_events(self) -> None:
        """Send the headers of a stream of events."""
        await self._start(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Send more of the body."""
        if data or last:
            self._last_write = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def json(self, body: Any, status: int = 200) -> None:
        """Send a whole JSON body."""
        data = msgspec.json.encode(body)
        if not self.started:
            await self._start(status, _JSON | {"content-length": str(len(data))})
        elif status != 200:
            # It is too late for the status. A body that never ends is the one failure that every client sees.
            await self.write(data)
            return
        await self.write(data, last=True)

    @contextmanager
    def kept_alive(self, event: Callable[[], bytes] | None) -> Iterator[None]:
        """Send `event()` in each silence. A plain reply has no events, and gets the white space that JSON allows."""

        async def send_keep_alives() -> None:
            while True:
                silent_seconds = time.monotonic() - self._last_write
                if silent_seconds < KEEP_ALIVE_SECONDS:
                    await asyncio.sleep(KEEP_ALIVE_SECONDS - silent_seconds)
                    continue
                if not self.started:
                    await self._start(200, _JSON)
                await self.write(event() if event else b"\n")

        # Most replies are over before the timer ends, and then cost no task.
        tasks: list[asyncio.Task[None]] = []
        timer = asyncio.get_running_loop().call_later(
            KEEP_ALIVE_SECONDS, lambda: tasks.append(asyncio.create_task(send_keep_alives()))
        )
        try:
            yield
        finally:
            timer.cancel()
            for task in tasks:
                task.cancel()

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        pairs = [(name.encode(), value.encode()) for name, value in {**headers, **self.headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
