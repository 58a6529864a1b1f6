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
    def __init__(self, *, batch: int, max_staleness: int, step: int, last_step: int, waits: bool = True) -> None:
        self._waits = waits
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
        horizon = self.sampling_step + self._max_staleness + 1
        if self._waits or self._taken == self._last_step:  # Otherwise the last steps need spare groups, as all do.
            horizon = min(horizon, self._last_step)
        return len(self._entries) < (horizon - self._taken) * self._batch

    def admit(self, ticket: int) -> None:
        self._entries[ticket] = _Entry(self.sampling_step + self._max_staleness)

    def complete(self, ticket: int, result: T) -> None:
        self._entries[ticket].result = result

    def discard(self, ticket: int) -> None:
        del self._entries[ticket]

    def take(self) -> dict[int, T] | None:
        """The oldest complete groups, unless it waits and training them now would make a slower group late."""
        ready = [(ticket, entry.result) for ticket, entry in self._entries.items() if entry.result is not None]
        chosen = dict(ready[: self._batch])
        others = [entry for ticket, entry in self._entries.items() if ticket not in chosen]
        late = any(place >= (entry.due - self._taken) * self._batch for place, entry in enumerate(others))
        if len(chosen) < self._batch or (late and self._waits):
            return None
        for ticket in chosen:
            del self._entries[ticket]
        self._taken += 1
        return chosen

    def overdue(self) -> list[int]:
        """The groups that can no longer be trained in time. There are none if it waits."""
        return [ticket for ticket, entry in self._entries.items() if entry.due < self._taken]

    def untake(self) -> None:
        """The last batch made no step."""
        self._taken -= 1
