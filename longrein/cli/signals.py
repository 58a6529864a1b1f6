"""Running a command's work so that a signal stops it cleanly."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from longrein.runtime.processes import hide_own_arguments

T = TypeVar("T")
_ECHO_SECONDS = 0.5
"""Signals this close together count as one, since `make` and `uv run` pass on a signal that we also get."""
_CLEAN_UP_SECONDS = 5
_SHOW_CURSOR = b"\x1b[?25h\n"


class Interrupted(Exception):
    """A signal has stopped the command, which has cleaned up."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number
        self.time = time.monotonic()


def run_interruptibly(work: Coroutine[Any, Any, T], stop_at_once: asyncio.Event | None = None) -> T:
    """Run the work until it ends, or until SIGINT, SIGTERM or SIGHUP cancels it and it has cleaned up.

    A second SIGINT or SIGTERM sets `stop_at_once`, on which the work gives up a save that it was finishing. If it
    has still not ended a few seconds later, the process exits, and its children end by themselves.
    """
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Respect `nohup`.
        numbers.append(signal.SIGHUP)
    hide_own_arguments()  # The config has been read, so its keys are known.
    earlier_handlers = {number: signal.getsignal(number) for number in numbers}
    interruption: Interrupted | None = None

    async def main() -> T:
        task = asyncio.ensure_future(work)
        loop = asyncio.get_running_loop()

        def stop(number: int, _: object) -> None:
            nonlocal interruption
            if loop.is_closed():
                return
            if interruption is None:
                interruption = Interrupted(number)
                loop.call_soon_threadsafe(task.cancel)
            elif number != signal.SIGHUP and time.monotonic() - interruption.time > _ECHO_SECONDS:
                if stop_at_once is not None:
                    loop.call_soon_threadsafe(stop_at_once.set)
                _exit_soon(interruption.exit_code)

        for number in numbers:
            signal.signal(number, stop)  # Unlike the loop's own handlers, this runs while something blocks the loop.
        try:
            return await task
        except BaseException:
            if interruption is not None:
                raise interruption from None
            raise

    try:
        return uvloop.run(main())
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _exit_soon(code: int) -> None:
    def leave() -> None:
        with suppress(OSError):
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)  # The live display has hidden it.
        os._exit(code)

    timer = threading.Timer(_CLEAN_UP_SECONDS, leave)
    timer.daemon = True
    timer.start()
