"""Starting a part of a run again after it fails: an engine, a rollout worker, or the trainer."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from longrein.runtime.processes import capture_error
from longrein.types.errors import LongreinError

MarkHealthy = Callable[[], None]
"""What supervised work calls once it has done something useful, such as serving a request or saving a checkpoint."""


@dataclass(frozen=True, kw_only=True)
class RestartPolicy:
    """The rules for starting failed work again.

    Restarts are counted in a row: the count goes back to zero each time the work marks itself healthy. An error that is
    not a `LongreinError` is a bug, and never leads to a restart.
    """

    max_restarts: int | None = 3
    """The most restarts in a row, or None for no limit."""
    delay_seconds: float = 0
    """The pause before each restart."""
    restart_on: tuple[type[LongreinError], ...] = (LongreinError,)
    """The errors that a restart may cure."""
    fatal: tuple[type[LongreinError], ...] = ()
    """Errors among those that would only happen again."""
    must_start_once: bool = True
    """Whether a failure is final if the work has never been healthy, in which case the config is the likely cause."""


async def supervise(
    start: Callable[[MarkHealthy], Coroutine[Any, Any, None]],
    policy: RestartPolicy,
    *,
    on_restart: Callable[[LongreinError], Awaitable[None]],
) -> None:
    """Run the work until it returns, and start it again after each failure that the policy allows for.

    `on_restart` gets the cause before each restart. The failure that is not followed by a restart is raised.
    """
    restarts = 0
    has_been_healthy = False

    def mark_healthy() -> None:
        nonlocal restarts, has_been_healthy
        restarts = 0
        has_been_healthy = True

    while True:
        cause = await capture_error(start(mark_healthy))
        if cause is None:
            return
        if not isinstance(cause, policy.restart_on) or isinstance(cause, policy.fatal):
            raise cause
        if policy.must_start_once and not has_been_healthy:
            raise cause
        if policy.max_restarts is not None and restarts >= policy.max_restarts:
            raise cause
        restarts += 1
        await on_restart(cause)
        await asyncio.sleep(policy.delay_seconds)
