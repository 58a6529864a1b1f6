"""Sending to a service that may be slow or gone, without ever holding up the run."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from longrein.telemetry.logs import log

T = TypeVar("T")
_CAPACITY = 10_000
_BATCH_SIZE = 64
_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 10


class ExportQueue(Generic[T]):
    """A queue whose own thread delivers items to a service, in batches.

    What does not fit, or cannot be delivered, is dropped. The log says so once for each outage.
    """

    def __init__(
        self, service: str, deliver: Callable[[list[T]], None], end: Callable[[], None] = lambda: None
    ) -> None:
        """Start the thread. `service` is the name for the log, and `end` is called after the last delivery."""
        self._service = service
        self._deliver = deliver
        self._end = end
        self._waiting: queue.Queue[T] = queue.Queue(_CAPACITY)
        self._is_closing = False
        self._is_failing = False
        self._has_overflowed = False
        self._thread = threading.Thread(target=self._deliver_until_closed, name=service, daemon=True)
        self._thread.start()

    def put(self, item: T) -> None:
        """Queue an item, or drop it if the queue is full."""
        try:
            self._waiting.put_nowait(item)
        except queue.Full:
            if not (self._has_overflowed or self._is_failing):
                log.warning(f"{self._service} does not keep up, so it misses some of the run.")
            self._has_overflowed = True

    def close(self) -> None:
        """Give a service that has been answering a few seconds to take the rest."""
        self._is_closing = True
        if self._is_failing:
            return
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive() and not self._is_failing:
            log.warning(f"{self._service} has not taken the end of the run. The run folder has all of it.")

    def _deliver_until_closed(self) -> None:
        while not (self._is_closing and self._waiting.empty()):
            try:
                batch = [self._waiting.get(timeout=_POLL_SECONDS)]
            except queue.Empty:
                continue
            while len(batch) < _BATCH_SIZE and not self._waiting.empty():
                batch.append(self._waiting.get())
            self._send(batch)
        self._end()

    def _send(self, batch: list[T]) -> None:
        try:
            self._deliver(batch)
        except Exception as error:  # noqa: BLE001  # Each client library has errors of its own.
            if not self._is_failing:
                log.warning(f"{self._service} misses what the run does until it answers again: {error}")
            self._is_failing = True
        else:
            if self._is_failing:
                log.info(f"{self._service} answers again.")
            self._is_failing = False
