"""Stopping a command without losing the save that it has begun."""

import asyncio
import signal
from collections.abc import Awaitable, Collection, Iterable
from contextlib import suppress
from typing import Any

import structlog


async def finish_saves(saves: Collection[asyncio.Task[Any]], unless: Iterable[Awaitable[object]]) -> None:
    """In a task that is ending, wait until the saves are done or one of the waits in `unless` is over.

    `saves` may gain tasks meanwhile. A further cancellation does not end the wait, because other parts of the command
    may fail as it stops, and each such failure cancels it again.
    """
    with suppress(OSError):  # The same signal may have closed the terminal, or ended a `tee`.
        structlog.get_logger("longrein").info(
            "Finishing the checkpoint that is being written. Ctrl-C now stops at once, without it."
        )
    reasons_to_give_up = [asyncio.ensure_future(wait) for wait in unless]
    while not any(reason.done() for reason in reasons_to_give_up):
        unfinished = [save for save in saves if not save.done()]
        if not unfinished:
            break
        with suppress(asyncio.CancelledError):
            await asyncio.wait([*unfinished, *reasons_to_give_up], return_when=asyncio.FIRST_COMPLETED)
    for reason in reasons_to_give_up:
        reason.cancel()


def leave_stopping_to_the_parent() -> None:
    """In a child that writes checkpoints, ignore the signals that Slurm and systemd send to every process of a job."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not passed on to its own children.
