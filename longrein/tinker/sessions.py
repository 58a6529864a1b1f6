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

FutureResult = bytes | dict[str, Any]
"""What a client's future resolves to: encoded protobuf, or a JSON object."""
RequestWork = Callable[[], Awaitable[FutureResult]]
"""A function that carries out one request."""

GAP_SECONDS = 330
"""How long a missing request is waited for. The SDK stops trying to send one after five minutes."""
_RESULT_SECONDS = 120
"""How long a result is kept after it is first fetched, in case the reply was lost."""


class RequestSequencer:
    """Runs one model's requests one at a time, in the order of their `seq_id`.

    The SDK numbers a model's requests from 1 and sends them concurrently, so they arrive in any order. Each waits in
    `turn` until all lower numbers have finished. A number that never arrives is skipped after `GAP_SECONDS`.
    """

    def __init__(self) -> None:
        self._current = 1
        self._current_since = time.monotonic()
        self._arrived: dict[int, asyncio.Event] = {}

    @property
    def first_missing(self) -> int:
        """The lowest `seq_id` that has yet to arrive. All below it can finish without any further request."""
        seq_id = self._current
        while seq_id in self._arrived:
            seq_id += 1
        return seq_id

    @asynccontextmanager
    async def turn(self, seq_id: int) -> AsyncIterator[None]:
        """Wait for the earlier requests, and hold back the later ones until the block ends."""
        if seq_id < self._current or seq_id in self._arrived:
            raise RequestError(f"Request {seq_id} of this model has had its turn, and its result is no longer kept.")
        self._arrived[seq_id] = asyncio.Event()
        self._advance_to(self._current)
        await self._arrived[seq_id].wait()
        try:
            yield
        finally:
            del self._arrived[seq_id]
            self._advance_to(seq_id + 1)

    def skip_lost_request(self) -> None:
        """Let later requests go on if the one that they wait for is long overdue."""
        is_blocked = bool(self._arrived) and self._current not in self._arrived
        if is_blocked and time.monotonic() - self._current_since > GAP_SECONDS:
            log.warning(f"A client's request {self._current} never came, so its later ones go on without it.")
            self._advance_to(min(self._arrived))

    def _advance_to(self, seq_id: int) -> None:
        self._current = seq_id
        self._current_since = time.monotonic()
        if seq_id in self._arrived:
            self._arrived[seq_id].set()


@dataclass(kw_only=True)
class ClientModel:
    """The model behind one `TrainingClient`. Its adapter and optimizer are on the trainer's ranks."""

    record: ModelRecord
    sequencer: RequestSequencer = field(default_factory=RequestSequencer)
    pending_saves: set[int] = field(default_factory=set)
    """The `seq_id` of each request to save that has arrived and has not ended."""


class TinkerSession:
    """All that the server holds for one `ServiceClient`.

    The id of each of its models, samplers and requests starts with the session's id and a colon.
    """

    def __init__(self) -> None:
        self.id = secrets.token_hex(6)
        self.last_seen = time.monotonic()
        self.models: dict[str, ClientModel] = {}
        self.sampler_paths: dict[str, str | None] = {}
        """The `tinker://` path that each sampler uses, or None for the base model."""
        self.unnamed_weights: dict[str, Path] = {}
        """The folders of the paths that last only as long as the session, from least to most recently used."""
        self.requests: dict[str, asyncio.Task[FutureResult]] = {}
        self._loads_and_unloads: set[asyncio.Task[FutureResult]] = set()

    def submit(self, request_id: str, work: RequestWork, *, loads_or_unloads: bool = False) -> None:
        """Start a request, unless it was sent before. `loads_or_unloads` marks one that adds or removes a model."""
        if request_id in self.requests:
            return
        task = asyncio.create_task(_result_or_failure(work))
        self.requests[request_id] = task
        if loads_or_unloads:
            self._loads_and_unloads.add(task)
            task.add_done_callback(self._loads_and_unloads.discard)

    async def result(self, request_id: str, seconds: float) -> FutureResult | None:
        """Wait for a request's result. Return None if it is not ready in that time."""
        task = self.requests.get(request_id)
        if task is None:
            raise RequestError(f"This server has no request {request_id}, or no longer keeps its result.", status=404)
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            return None
        asyncio.get_running_loop().call_later(_RESULT_SECONDS, self.requests.pop, request_id, None)
        if task.cancelled():
            return failure(RequestError("The session ended first."))
        return task.result()

    async def wait_for_loads_and_unloads(self) -> None:
        """Wait for every submitted request that adds or removes a model."""
        if self._loads_and_unloads:
            await asyncio.wait(self._loads_and_unloads)

    def cancel(self) -> None:
        """Cancel every request that has not ended."""
        for task in self.requests.values():
            task.cancel()


def failure(error: LongreinError) -> dict[str, Any]:
    """Return the result from which the SDK raises `RequestFailedError`."""
    category = "user" if isinstance(error, RequestError) else "server"
    return {"error": str(error), "category": category}


async def _result_or_failure(work: RequestWork) -> FutureResult:
    try:
        return await work()
    except Exception as error:  # noqa: BLE001  # It is this request's result, and must not end anyone else's.
        cause = first_cause(error)
        if isinstance(cause, LongreinError):
            return failure(cause)
        log.exception("A request failed in the Tinker server")
        return failure(LongreinError(f"The server failed: {cause!r}"))
