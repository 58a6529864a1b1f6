"""A command's work, on a thread and an event loop of its own, so that the caller's loop is left alone."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

import structlog
import uvloop

from longrein.runtime.processes import allow_many_files
from longrein.runtime.terminal import printable
from longrein.telemetry.logs import configure_logs
from longrein.types.errors import LongreinError, first_cause

T = TypeVar("T")


class Background(Generic[T]):
    """Work that starts at once on its own thread, and that the caller can wait for or cancel.

    An interruption of the caller, such as Ctrl-C or a notebook's stop button, cancels the work and waits for it to
    clean up. So no engine or trainer outlives the call.
    """

    def __init__(self, work: Coroutine[Any, Any, T], stop_at_once: asyncio.Event | None = None) -> None:
        """A second interruption sets `stop_at_once`, on which the work gives up a save that it was finishing."""
        self._stop_at_once = stop_at_once or asyncio.Event()
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        allow_many_files()
        if not structlog.is_configured():
            configure_logs()
        self._loop = uvloop.new_event_loop()
        self._task = self._loop.create_task(work)
        self._cancelled = False
        self.ended = Future[T]()
        """This is done once all that the work started has gone."""
        threading.Thread(target=self._run, name="longrein", daemon=True).start()

    def wait(self, or_until: Future[Any] | None = None) -> None:
        """Wait until the work has ended, or `or_until` is done. An interruption cancels the work first."""
        reached = threading.Event()
        try:
            self.ended.add_done_callback(lambda _: reached.set())
            if or_until is not None:
                or_until.add_done_callback(lambda _: reached.set())
            while not reached.wait(0.2):  # A signal that another thread takes does not end a wait.
                pass
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Cancel the work and wait for it to end. An interruption hurries that, and does not wait for it."""
        if not self._cancelled:  # A second one would cut the clean-up short.
            self._cancelled = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._task.cancel)
        try:
            while not wait([self.ended], 0.2).done:
                pass
        except BaseException:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._stop_at_once.set)
            raise

    def result(self) -> T:
        """Wait for the work, and return its result or raise its error."""
        self.wait()
        error = self.ended.exception()
        cause = None if error is None else first_cause(error)
        if isinstance(cause, LongreinError):
            cause.args = (printable(str(cause)),)  # Python prints it, and it may quote a sandbox's output.
            raise cause.with_traceback(None) from None  # Its message says it all.
        return self.ended.result()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):
                result = self._loop.run_until_complete(self._task)
        except BaseException as error:  # noqa: BLE001  # Whoever waits gets it.
            self.ended.set_exception(error)
        else:
            self.ended.set_result(result)
