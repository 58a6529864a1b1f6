"""Sending to a service that may be slow or gone, without ever holding up the run."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from longrein.telemetry.logs import log

T = TypeVar("T")
_CAPACITY, _BATCH, _LAST_SECONDS = 10_000, 64, 10


class ExportQueue(Generic[T]):
    """A thread delivers what is put here, in batches. What does not fit, or cannot be delivered, is dropped."""

    def __init__(
        self, service: str, deliver: Callable[[list[T]], None], end: Callable[[], None] = lambda: None
    ) -> None:
        self._service, self._deliver, self._end = service, deliver, end
        self._waiting: queue.Queue[T] = queue.Queue(_CAPACITY)
        self._closing = self._failing = self._overflowed = False
        self._thread = threading.Thread(target=self._work, name=service, daemon=True)
        self._thread.start()

    def put(self, item: T) -> None:
        try:
            self._waiting.put_nowait(item)
        except queue.Full:
            if not (self._overflowed or self._failing):
                log.warning(f"{self._service} does not keep up, so it misses some of the run.")
            self._overflowed = True

    def close(self) -> None:
        """Gives a service that has been answering a few seconds for the rest."""
        self._closing = True
        self._thread.join(0 if self._failing else _LAST_SECONDS)
        if self._thread.is_alive() and not self._failing:
            log.warning(f"{self._service} has not taken the end of the run. The run folder has all of it.")

    def _work(self) -> None:
        while not (self._closing and self._waiting.empty()):
            with suppress(queue.Empty):
                batch = [self._waiting.get(timeout=0.2)]
                batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), _BATCH - 1))]
                self._send(batch)
        self._end()

    def _send(self, batch: list[T]) -> None:
        try:
            self._deliver(batch)
        except Exception as error:  # noqa: BLE001  # Each client library has errors of its own.
            if not self._failing:
                log.warning(f"{self._service} misses what the run does until it answers again: {error}")
            self._failing = True
        else:
            if self._failing:
                log.info(f"{self._service} answers again.")
            self._failing = False
