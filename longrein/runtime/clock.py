"""An agent's clock, which stops while it waits for us."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

PausedSeconds = Callable[[], Awaitable[float]]
"""Gives the seconds so far that do not count."""
_TICK_SECONDS = 2


class _LoopClock:
    """How long an event loop has been running. Its agents share one, as thousands of ticks would take a core."""

    def __init__(self) -> None:
        self._seconds, self._read = 0.0, time.monotonic()
        self._tick()

    def now(self) -> float:
        before, self._read = self._read, time.monotonic()
        self._seconds += min(self._read - before, _TICK_SECONDS + 1)  # Any more, and this process stood still.
        return self._seconds

    def _tick(self) -> None:
        self.now()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, context=Context())


_clocks = WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopClock]()


async def done_within(work: asyncio.Future[Any], timeout: float, paused_seconds: PausedSeconds | None) -> bool:
    """Waits for the work, and leaves it running if its time runs out."""
    if (loop := asyncio.get_running_loop()) not in _clocks:
        _clocks[loop] = _LoopClock()
    started, left = _clocks[loop].now(), timeout
    while left > 0 and not (await asyncio.wait([work], timeout=max(left, 0.1)))[0]:
        spent = _clocks[loop].now() - started
        left = timeout + (await paused_seconds() if paused_seconds else 0) - spent
    return work.done()
