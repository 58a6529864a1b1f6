"""The order in which tasks are issued, and the position in it that a checkpoint keeps."""

import random

import msgspec

from longrein.tasks.task import Task


class Position(msgspec.Struct, frozen=True):
    issued: int = 0
    owed: tuple[int, ...] = ()
    """Tickets that were issued and not yet trained. A resumed run issues them first."""


class TaskOrder:
    """Each epoch has every task once, shuffled by the seed. A ticket is a place in that endless order."""

    def __init__(self, tasks: list[Task], seed: int, position: Position) -> None:
        self._tasks = tasks
        self._seed = seed
        self._issued = position.issued
        self._again = list(position.owed)
        self._out: set[int] = set()
        self._epoch: tuple[int, list[Task]] = (-1, [])

    @property
    def position(self) -> Position:
        return Position(self._issued, tuple(sorted([*self._out, *self._again])))

    def issue(self) -> tuple[int, Task]:
        if not self._again:
            self._again.append(self._issued)
            self._issued += 1
        ticket = self._again.pop(0)
        self._out.add(ticket)
        epoch, place = divmod(ticket, len(self._tasks))
        if self._epoch[0] != epoch:
            self._epoch = (
                epoch,
                random.Random(f"{self._seed}/{epoch}").sample(self._tasks, len(self._tasks)),
            )
        return ticket, self._epoch[1][place]

    def settle(self, ticket: int) -> None:
        self._out.remove(ticket)
