"""Which task comes next."""

import functools
import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from longrein.core.plugins import Plugin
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

    def next(self, tasks: Sequence[Task], state: State) -> Task:
        sources: dict[str, list[Task]] = {}
        for task in tasks:
            sources.setdefault(str(task.source), []).append(task)
        drawn: dict[str, int] = state.setdefault("drawn", {})
        source = min(sources, key=lambda name: (drawn.get(name, 0) + 0.5) / sources[name][0].weight)
        epoch, place = divmod(drawn.get(source, 0), len(sources[source]))
        drawn[source] = drawn.get(source, 0) + 1
        return sources[source][_order(f"{state['seed']}/{epoch}", len(sources[source]))[place]]


@functools.lru_cache(64)
def _order(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
