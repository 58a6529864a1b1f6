"""Which task comes next."""

import functools
import random
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from longrein.config.plugins import Plugin
from longrein.tasks.task import Task

State = dict[str, Any]
"""All that a sampler remembers, as JSON values. It starts as {"seed": ...}, and is kept in each checkpoint."""


class Sampler(Plugin):
    entry_points: ClassVar[str] = "longrein.samplers"
    default_kind: ClassVar[str] = "shuffle"

    @abstractmethod
    def next(self, tasks: Sequence[Task], state: State) -> Task: ...

    def observe(self, task: Task, rewards: list[float], state: State) -> None:
        """Gets a group's rewards when it goes to be trained."""


class Shuffle(Sampler):
    """Sources take turns by their weights, and each goes through its tasks in a new order every epoch."""

    _tasks: Sequence[Task] = ()
    _sources: dict[str, list[Task]] = {}

    def next(self, tasks: Sequence[Task], state: State) -> Task:
        if tasks is not self._tasks:  # A run gives the same ones each time, and may have a million.
            self._tasks, self._sources = tasks, {}
            for task in tasks:
                self._sources.setdefault(str(task.source), []).append(task)
        sources = self._sources
        source, place = draw({name: (len(each), each[0].weight) for name, each in sources.items()}, state)
        return sources[source][place]


def draw(sources: Mapping[str, tuple[int, float]], state: State) -> tuple[str, int]:
    """Given each source's size and weight, the next source and a place in it."""
    drawn: dict[str, int] = state.setdefault("drawn", {})
    if state.get("weights") != (weights := {name: weight for name, (_, weight) in sources.items()}):
        state |= {"weights": weights, "since": dict(drawn)}  # Or a resume with new ones would make up for the past.
    source = min(sources, key=lambda name: (drawn.get(name, 0) - state["since"].get(name, 0) + 0.5) / weights[name])
    epoch, place = divmod(drawn.get(source, 0), size := sources[source][0])
    drawn[source] = drawn.get(source, 0) + 1
    return source, _order(f"{state['seed']}/{epoch}", size)[place]


@functools.lru_cache(64)
def _order(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
