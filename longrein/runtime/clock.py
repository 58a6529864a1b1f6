"""An agent's clock, which stops while it waits for us."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

PausedSeconds = Callable[[], Awaitable[float]]
"""A function that returns how many seconds so far do not count against the agent."""
_TICK_SECONDS = 2


class _LoopClock:
    """A clock that runs only while its event loop does. The loop's agents share it, as many ticks would take a core."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()
        self._tick()

    def now(self) -> float:
        now = time.monotonic()
        # A gap of much more than a tick means that this process stood still.
        self._seconds += min(now - self._last_read, _TICK_SECONDS + 1)
        self._last_read = now
        return self._seconds

    def _tick(self) -> None:
        self.now()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, context=Context())


_clocks = WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopClock]()


async def done_within(work: asyncio.Future[Any], timeout: float, paused_seconds: PausedSeconds | None) -> bool:
    """Wait for the work, and return whether it is done. If its time runs out first, it is left running."""
    loop = asyncio.get_running_loop()
    if loop not in _clocks:
        _clocks[loop] = _LoopClock()
    clock = _clocks[loop]
    started = clock.now()
    seconds_left = timeout
    while seconds_left > 0:
        await asyncio.wait([work], timeout=max(seconds_left, 0.1))
        if work.done():
            break
        seconds_left = timeout - (clock.now() - started)
        if paused_seconds:
            seconds_left += await paused_seconds()
    return work.done()
