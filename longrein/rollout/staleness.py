"""The staleness bound, as bookkeeping alone: which groups may start, and which train next."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    due: int
    """The most steps that the trainer may have taken when it takes this group."""
    result: T | None = None


class StalenessWindow(Generic[T]):
    def __init__(self, *, batch: int, max_staleness: int, step: int, last_step: int) -> None:
        self._batch = batch
        self._max_staleness = max_staleness
        self._last_step = last_step
        self._taken = step
        self.sampling_step = step
        """The steps behind the weights that the engines hold."""
        self._entries: dict[int, _Entry[T]] = {}

    @property
    def has_room(self) -> bool:
        """Whether a group that starts now can still be trained in time."""
        steps = min(self.sampling_step + self._max_staleness + 1, self._last_step) - self._taken
        return len(self._entries) < steps * self._batch

    def admit(self, ticket: int) -> None:
        self._entries[ticket] = _Entry(self.sampling_step + self._max_staleness)

    def complete(self, ticket: int, result: T) -> None:
        self._entries[ticket].result = result

    def discard(self, ticket: int) -> None:
        del self._entries[ticket]

    def take(self) -> dict[int, T] | None:
        """The oldest complete groups, unless training them now would make a slower group late."""
        ready = [(ticket, entry.result) for ticket, entry in self._entries.items() if entry.result is not None]
        chosen = dict(ready[: self._batch])
        others = [entry for ticket, entry in self._entries.items() if ticket not in chosen]
        late = any(place >= (entry.due - self._taken) * self._batch for place, entry in enumerate(others))
        if len(chosen) < self._batch or late:
            return None
        for ticket in chosen:
            del self._entries[ticket]
        self._taken += 1
        return chosen

    def untake(self) -> None:
        """The last batch made no step."""
        self._taken -= 1
