"""Which task comes next."""

import functools
import random
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from longrein.config.plugins import Plugin
from longrein.tasks.task import Task

SamplerMemory = dict[str, Any]
"""All that a sampler remembers, as JSON values. It starts as {"seed": ...}, and is kept in each checkpoint."""


class Sampler(Plugin):
    """The order in which tasks are trained on.

    A subclass defines `next`, and may learn from rewards in `observe`, as a curriculum does. It keeps all that it
    remembers in `state`, a dict of JSON values that starts as `{"seed": ...}` and is stored in each checkpoint.
    """

    entry_points: ClassVar[str] = "longrein.samplers"
    default_kind: ClassVar[str] = "shuffle"

    @abstractmethod
    def next(self, tasks: Sequence[Task], state: SamplerMemory) -> Task:
        """Return the task for the next group, and record in `state` whatever the later choices depend on."""

    def observe(self, task: Task, rewards: list[float], state: SamplerMemory) -> None:
        """Take note of a group's rewards on a task, when the group goes to be trained."""


class Shuffle(Sampler):
    """A sampler whose sources take turns by their weights. Each goes through its tasks in a new order every epoch."""

    _tasks: Sequence[Task] = ()
    _sources: dict[str, list[Task]] = {}

    def next(self, tasks: Sequence[Task], state: SamplerMemory) -> Task:
        """Return the next task of the shuffled order."""
        if tasks is not self._tasks:  # A run gives the same ones each time, and may have a million.
            self._tasks = tasks
            self._sources = {}
            for task in tasks:
                self._sources.setdefault(str(task.source), []).append(task)
        sizes_and_weights = {name: (len(tasks), tasks[0].weight) for name, tasks in self._sources.items()}
        source, index = draw(sizes_and_weights, state)
        return self._sources[source][index]


def draw(sources: Mapping[str, tuple[int, float]], state: SamplerMemory) -> tuple[str, int]:
    """Return the name of the next source and an index into it, given each source's size and weight by its name."""
    weights = {name: weight for name, (_, weight) in sources.items()}
    drawn: dict[str, int] = state.setdefault("drawn", {})
    if state.get("weights") != weights:
        # Counting starts again, or a resume with new weights would make up for the past.
        state["weights"] = weights
        state["since"] = dict(drawn)

    def weighted_draws(name: str) -> float:
        since_change: int = drawn.get(name, 0) - state["since"].get(name, 0)
        return (since_change + 0.5) / weights[name]

    source = min(sources, key=weighted_draws)
    size, _ = sources[source]
    epoch, position = divmod(drawn.get(source, 0), size)
    drawn[source] = drawn.get(source, 0) + 1
    return source, _order(f"{state['seed']}/{epoch}", size)[position]


@functools.lru_cache(64)
def _order(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
