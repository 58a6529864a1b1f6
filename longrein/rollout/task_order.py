"""The order in which tasks are issued, and the position in it that a checkpoint keeps."""

import itertools
from typing import Any

import msgspec

from longrein.tasks.samplers import Sampler
from longrein.tasks.task import Task
from longrein.types.errors import LongreinError


class SamplerState(msgspec.Struct, frozen=True):
    sampler: dict[str, Any] = {}
    owed: tuple[str, ...] = ()
    """The tasks that were issued and not yet trained. A resumed run issues them first."""


class TaskOrder:
    """A ticket stands for one issue of a task."""

    def __init__(self, tasks: list[Task], sampler: Sampler, seed: int, position: SamplerState) -> None:
        self._tasks = tasks
        self._sampler = sampler
        self._state = {"seed": seed} | _copy(position.sampler)
        by_id = {task.id: task for task in tasks}
        self._again = [by_id[task_id] for task_id in position.owed if task_id in by_id]
        self._out: dict[int, Task] = {}
        self._tickets = itertools.count()

    @property
    def position(self) -> SamplerState:
        return SamplerState(_copy(self._state), tuple(task.id for task in (*self._out.values(), *self._again)))

    def issue(self) -> tuple[int, Task]:
        task = self._again.pop(0) if self._again else self._sampler.next(self._tasks, self._state)
        self._out[ticket := next(self._tickets)] = task
        return ticket, task

    def settle(self, ticket: int, rewards: list[float] | None = None) -> None:
        task = self._out.pop(ticket)
        if rewards:
            self._sampler.observe(task, rewards, self._state)


def _copy(state: dict[str, Any]) -> dict[str, Any]:
    try:
        return msgspec.json.decode(msgspec.json.encode(state), type=dict[str, Any])
    except TypeError as error:
        raise LongreinError(f"The sampler's state must hold only JSON values: {error}") from error
