"""The deadline of last resort: a run that stands still says what it waits for, and in the end stops."""

import asyncio

from longrein.orchestrator.control import RunControl
from longrein.orchestrator.state import Phase, RunState
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError

_FIRST_WARNING_SECONDS = 600
_OPEN_ENDED_PHASES = (Phase.PAUSED, Phase.WAITING_FOR_REWARDS)
"""The phases that last until someone else acts, and so are never a stall."""


async def watch_for_stalls(state: RunState, control: RunControl, limit_seconds: float) -> None:
    """Raise once the run has made no progress for `limit_seconds`. Runs until it is cancelled.

    Time is counted in ticks, so a run whose process was suspended has not stalled.
    """
    tick_seconds = min(limit_seconds / 10, 5)
    last_progress = _progress_of(state)
    still_seconds = 0.0
    warn_at = _FIRST_WARNING_SECONDS
    while True:
        await asyncio.sleep(tick_seconds)
        still_seconds += tick_seconds
        progress = _progress_of(state)
        if progress != last_progress or state.phase in _OPEN_ENDED_PHASES:
            last_progress = progress
            still_seconds = 0
            warn_at = _FIRST_WARNING_SECONDS
        elif still_seconds >= limit_seconds:
            control.stop_at_once.set()  # A save that is under way has stalled too.
            raise LongreinError(
                f"Nothing has moved for {limit_seconds:g} s, and the run is still {state.description}. See the run "
                "folder's logs/. The same command resumes. If it only needs longer, raise stall_timeout."
            )
        elif still_seconds >= warn_at:
            log.warning(f"Nothing has moved for {still_seconds / 60:.0f} minutes. The run is {state.description}.")
            warn_at *= 2


def _progress_of(state: RunState) -> object:
    """Return a value that changes whenever the thing that the run waits for moves."""
    # Episodes that end say nothing of a trainer that has frozen.
    episodes_ended = state.episodes_ended if state.waits_for_episodes else None
    return state.step, state.phase, episodes_ended
