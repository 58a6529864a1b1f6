"""A client's session: its requests, each of which runs once, and its models, whose requests run in order."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longrein.telemetry.logs import log
from longrein.tinker.checkpoints import ModelRecord
from longrein.types.errors import LongreinError, RequestError, first_cause

Result = bytes | dict[str, Any]
"""Protobuf or JSON."""
Work = Callable[[], Awaitable[Result]]
GAP_SECONDS = 330
"""The SDK tries to send a request for five minutes. One that has not come by then never will."""
_RESULT_SECONDS = 120
"""How long a result is kept after it is first fetched, in case the reply was lost."""


class Order:
    """Lets one model's requests run by their `seq_id`, which counts from 1, in whatever order they come."""

    def __init__(self) -> None:
        self.next = 1
        self._come: dict[int, asyncio.Event] = {}
        self._changed = time.monotonic()

    @property
    def after_those_ready(self) -> int:
        return next(number for number in range(self.next, 2**63) if number not in self._come)

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        if number < self.next or number in self._come:
            raise RequestError(f"Request {number} of this model has had its turn, and its result is no longer kept.")
        self._come[number] = asyncio.Event()
        self._go_on(self.next)
        await self._come[number].wait()
        try:
            yield
        finally:
            del self._come[number]
            self._go_on(number + 1)

    def pass_over_gap(self) -> None:
        if self._come and self.next not in self._come and time.monotonic() - self._changed > GAP_SECONDS:
            log.warning(f"A client's request {self.next} never came, so its later ones go on without it.")
            self._go_on(min(self._come))

    def _go_on(self, number: int) -> None:
        self.next, self._changed = number, time.monotonic()
        if number in self._come:
            self._come[number].set()


@dataclass
class Model:
    record: ModelRecord
    order: Order = field(default_factory=Order)
    saves: set[int] = field(default_factory=set)
    """The `seq_id` of each request to save that has come, and has not ended."""


@dataclass
class Session:
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    seen: float = field(default_factory=time.monotonic)
    models: dict[str, Model] = field(default_factory=dict)
    samplers: dict[str, str | None] = field(default_factory=dict)
    """The path that each samples, or None for the base model."""
    unnamed: dict[str, Path] = field(default_factory=dict)
    """The folders of the paths that last only as long as the session. The one that was used last is last."""
    requests: dict[str, asyncio.Task[Result]] = field(default_factory=dict)

    def submit(self, request_id: str, work: Work) -> None:
        """A request that is sent again is not run again."""
        if request_id not in self.requests:
            self.requests[request_id] = asyncio.create_task(_outcome(work))

    async def result(self, request_id: str, seconds: float) -> Result | None:
        """None if it is not ready in that time."""
        if (task := self.requests.get(request_id)) is None:
            raise RequestError(f"This server has no request {request_id}, or no longer keeps its result.", status=404)
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            return None
        asyncio.get_running_loop().call_later(_RESULT_SECONDS, self.requests.pop, request_id, None)
        return failure(RequestError("The session ended first.")) if task.cancelled() else task.result()

    async def settled(self, kind: str) -> None:
        """Waits for the requests that have this in their id."""
        if tasks := [task for request_id, task in self.requests.items() if kind in request_id]:
            await asyncio.wait(tasks)

    def cancel(self) -> None:
        for task in self.requests.values():
            task.cancel()


def failure(error: LongreinError) -> dict[str, Any]:
    return {"error": str(error), "category": "user" if isinstance(error, RequestError) else "server"}


async def _outcome(work: Work) -> Result:
    try:
        return await work()
    except Exception as error:  # noqa: BLE001  # It is this request's result, and must not end anyone else's.
        if not isinstance(cause := first_cause(error), LongreinError):
            log.exception("A request failed in the Tinker server")
            cause = LongreinError(f"The server failed: {cause!r}")
        return failure(cause)
