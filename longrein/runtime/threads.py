"""Running someone else's blocking code."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_own_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Start blocking work in a new thread, and return a future of its result.

    It does not use the shared pool, which a few calls that never return would take from the gateway.
    """
    return asyncio.wrap_future(start_in_own_thread(work))


def start_in_own_thread(work: Callable[[], T]) -> Future[T]:
    """Do as `in_own_thread` does, for a caller with no event loop. The process may exit while the work goes on."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001  # Whoever waits gets it.
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return result
