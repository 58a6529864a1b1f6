"""An agent's clock, which stops while it waits for us."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

Excused = Callable[[], Awaitable[float]]
"""Gives the seconds so far that do not count."""


async def done_within(work: asyncio.Future[Any], timeout: float, excused: Excused | None) -> bool:
    """Waits for the work, and leaves it running if its time runs out."""
    started, left = time.monotonic(), timeout
    while left > 0 and not (await asyncio.wait([work], timeout=max(left, 0.1)))[0]:
        left = timeout + (await excused() if excused else 0) - (time.monotonic() - started)
    return work.done()
