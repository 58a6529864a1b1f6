"""The deadline of last resort: a run that stands still says what it waits for, and in the end stops."""

import asyncio

from longrein.orchestrator.state import Progress
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError

_FIRST_WARNING_SECONDS = 600


async def watch_for_stalls(progress: Progress, seconds: float) -> None:
    """Until it is cancelled. Time is counted in ticks, so a run that was itself suspended has not stalled."""
    tick, seen, still, warn_at = min(seconds / 10, 5), progress.advances, 0.0, _FIRST_WARNING_SECONDS
    while True:
        await asyncio.sleep(tick)
        still += tick
        if progress.advances != seen or progress.waits_for_others:
            seen, still, warn_at = progress.advances, 0, _FIRST_WARNING_SECONDS
        elif still >= seconds:
            progress.stop_at_once.set()  # A save that is under way has stalled too.
            raise LongreinError(
                f"Nothing has moved for {seconds:g} s, and the run is still {progress.doing}. See the run folder's "
                "logs/. The same command resumes. If it only needs longer, raise stall_timeout."
            )
        elif still >= warn_at:
            log.warning(f"Nothing has moved for {still / 60:.0f} minutes. The run is {progress.doing}.")
            warn_at *= 2
