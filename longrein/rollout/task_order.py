"""The order in which tasks are issued, and the position in it that a checkpoint keeps."""

import itertools
from typing import Any

import msgspec

from longrein.tasks.samplers import Sampler
from longrein.tasks.task import Task
from longrein.types.errors import LongreinError


class SamplerState(msgspec.Struct, frozen=True):
    """How far a run has come through its training data. It is stored in each checkpoint's `state.json`."""

    sampler: dict[str, Any] = {}
    """The state of whatever chooses the data, as JSON values."""
    pending_task_ids: tuple[str, ...] = msgspec.field(default=(), name="owed")
    """The tasks that were issued and not yet trained. A resumed run issues them first."""


class TaskOrder:
    """A task sampler with its state, and the tasks that it has issued for groups that are not yet settled."""

    def __init__(self, tasks: list[Task], sampler: Sampler, seed: int, position: SamplerState) -> None:
        self._tasks = tasks
        self._sampler = sampler
        self._state = {"seed": seed} | _copy_as_json(position.sampler)
        by_id = {task.id: task for task in tasks}
        self._to_reissue = [by_id[task_id] for task_id in position.pending_task_ids if task_id in by_id]
        self._issued: dict[int, Task] = {}
        self._group_ids = itertools.count()

    @property
    def position(self) -> SamplerState:
        """The state from which a resumed run goes on."""
        pending = [*self._issued.values(), *self._to_reissue]
        return SamplerState(sampler=_copy_as_json(self._state), pending_task_ids=tuple(task.id for task in pending))

    def issue(self) -> tuple[int, Task]:
        """Choose the task of the next group. Return the group's id, and the task."""
        if self._to_reissue:  # noqa: SIM108  # Either branch changes state.
            task = self._to_reissue.pop(0)
        else:
            task = self._sampler.next(self._tasks, self._state)
        group_id = next(self._group_ids)
        self._issued[group_id] = task
        return group_id, task

    def settle(self, group_id: int, rewards: list[float] | None = None) -> None:
        """Note that a group has been trained or left out, and show the sampler its rewards if it has any."""
        task = self._issued.pop(group_id)
        if rewards:
            self._sampler.observe(task, rewards, self._state)


def _copy_as_json(state: dict[str, Any]) -> dict[str, Any]:
    try:
        return msgspec.json.decode(msgspec.json.encode(state), type=dict[str, Any])
    except TypeError as error:
        raise LongreinError(f"The sampler's state must hold only JSON values: {error}") from error
