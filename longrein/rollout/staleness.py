"""The staleness bound, as bookkeeping alone: which groups may start, and which train next."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(kw_only=True)
class _AdmittedGroup(Generic[T]):
    due: int
    """The most steps that the trainer may have taken when it takes this group."""
    result: T | None = None
    """None while the group's episodes are still running."""


class StalenessWindow(Generic[T]):
    """The groups that have been admitted and not yet trained, oldest first.

    A group that starts on the weights of step `s` must be taken before the trainer has made more than
    `s + max_staleness` steps. The window admits only as many groups as the steps up to then can take, `batch` groups
    each. If a slow group would miss its step, a window that `waits` holds the step back. Otherwise the step goes ahead,
    and `overdue` names the group.
    """

    def __init__(self, *, batch: int, max_staleness: int, step: int, last_step: int, waits: bool = True) -> None:
        self._waits = waits
        self._batch = batch
        self._max_staleness = max_staleness
        self._last_step = last_step
        self._steps_taken = step
        self.sampling_step = step
        """The number of steps behind the weights that the engines hold."""
        self._groups: dict[int, _AdmittedGroup[T]] = {}

    @property
    def has_room(self) -> bool:
        """Whether a group that starts now can still be trained in time."""
        horizon = self.sampling_step + self._max_staleness + 1
        # A window that drops groups needs spare ones up to the very last step.
        if self._waits or self._steps_taken == self._last_step:
            horizon = min(horizon, self._last_step)
        return len(self._groups) < (horizon - self._steps_taken) * self._batch

    def admit(self, group_id: int) -> None:
        """Note that a group starts now, on the weights that the engines hold."""
        self._groups[group_id] = _AdmittedGroup(due=self.sampling_step + self._max_staleness)

    def complete(self, group_id: int, result: T) -> None:
        """Note that a group is ready to be trained."""
        self._groups[group_id].result = result

    def discard(self, group_id: int) -> None:
        """Forget a group that will not be trained, which makes room for another."""
        del self._groups[group_id]

    def take(self) -> dict[int, T] | None:
        """Take the oldest complete groups as one step's batch, or return None if the step has to wait."""
        chosen: dict[int, T] = {}
        remaining = []
        for group_id, group in self._groups.items():
            if group.result is not None and len(chosen) < self._batch:
                chosen[group_id] = group.result
            else:
                remaining.append(group)
        if len(chosen) < self._batch:
            return None
        if self._waits and self._would_be_late(remaining):
            return None
        for group_id in chosen:
            del self._groups[group_id]
        self._steps_taken += 1
        return chosen

    def untake(self) -> None:
        """Note that the last batch made no step."""
        self._steps_taken -= 1

    def overdue(self) -> list[int]:
        """List the groups that can no longer be trained in time. A window that waits has none."""
        return [group_id for group_id, group in self._groups.items() if group.due < self._steps_taken]

    def _would_be_late(self, remaining: list[_AdmittedGroup[T]]) -> bool:
        """Return whether, after one more step, the steps that are left could not take all of these in time."""
        for groups_ahead, group in enumerate(remaining):
            if groups_ahead >= (group.due - self._steps_taken) * self._batch:
                return True
        return False
