"""Saying what a slow start on a cluster waits for, since the nodes' logs are not at hand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from longrein.telemetry.logs import log

FIRST_REPORT_SECONDS = 60


@asynccontextmanager
async def waiting_for(what: str) -> AsyncIterator[None]:
    """Log what the block waits for once it has taken a minute, and again each time that it has taken twice as long."""

    async def report() -> None:
        waited = 0
        while True:
            pause = max(waited, FIRST_REPORT_SECONDS)
            await asyncio.sleep(pause)
            waited += pause
            log.info(f"After {waited} s, the run still waits for {what}.")

    reporting = asyncio.create_task(report())  # A task group would wrap the block's errors.
    try:
        yield
    finally:
        reporting.cancel()
