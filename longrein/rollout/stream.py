"""Groups for the trainer, made while it trains; and evaluation, on the same slots."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Protocol

from longrein.core.errors import LongreinError
from longrein.core.versions import Version
from longrein.rollout.episodes import EpisodeRunner, Scored
from longrein.rollout.order import Position, TaskOrder
from longrein.rollout.staleness import StalenessWindow
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics


class Stream(Protocol):
    """Where a training loop gets its groups."""

    @property
    def position(self) -> Position: ...

    @property
    def running(self) -> int:
        """How many episodes are."""

    @property
    def activity(self) -> str:
        """What a step that waits is waiting for."""

    def needed_since(self) -> float:
        """When the oldest episode that is still to be trained began."""

    def take_metrics(self) -> Metrics:
        """Of what has happened since the last time."""

    async def next_batch(self) -> list[list[Scored]]: ...

    async def engines_reached(self, version: Version) -> None: ...


class GroupStream:
    activity = "waiting for episodes"

    def __init__(self, runner: EpisodeRunner, order: TaskOrder, *, step: int, last_step: int) -> None:
        self._order = order
        self._runner = runner
        self._config = config = runner.config
        self._window = StalenessWindow[list[Scored]](
            batch=config.groups_per_step, max_staleness=config.max_staleness, step=step, last_step=last_step
        )
        self._changed = asyncio.Condition()
        self._started: dict[int, float] = {}
        self._in_training: list[int] = []

    @property
    def position(self) -> Position:
        return self._order.position

    @property
    def running(self) -> int:
        return self._runner.running

    def take_metrics(self) -> Metrics:
        return {"train/faults": self._runner.take_fault_count()}

    def needed_since(self) -> float:
        return min(self._started.values(), default=time.time())

    async def produce(self) -> None:
        """Starts groups for as long as there is room for them. Runs until it is cancelled."""
        async with asyncio.TaskGroup() as groups:
            while True:
                async with self._changed:
                    await self._changed.wait_for(lambda: self._window.has_room)
                # A group is as old as the weights when its first episode gets a slot, not when it began to wait.
                await self._runner.slots.acquire()
                ticket, task = self._order.issue()
                self._window.admit(ticket)
                self._started[ticket] = time.time()
                group_id, episodes = secrets.token_hex(8), []
                for place in range(self._config.group_size):
                    if place:
                        await self._runner.slots.acquire()
                    episodes.append(
                        groups.create_task(_in_slot(self._runner, task, self._config.temperature, group_id))
                    )
                groups.create_task(self._collect(ticket, task, episodes))

    async def next_batch(self) -> list[list[Scored]]:
        for ticket in self._in_training:
            del self._started[ticket]
        async with self._changed:
            while (batch := self._window.take()) is None:
                await self._changed.wait()
        for ticket in batch:
            self._order.settle(ticket)
        self._in_training = list(batch)
        return list(batch.values())

    async def engines_reached(self, version: Version) -> None:
        async with self._changed:
            self._window.sampling_step = version.step
            self._changed.notify_all()

    async def _collect(self, ticket: int, task: Task, episodes: list[asyncio.Task[Scored | None]]) -> None:
        await asyncio.wait(episodes)
        survivors = [scored for e in episodes if not e.cancelled() and not e.exception() and (scored := e.result())]
        async with self._changed:
            if len(survivors) >= 2:
                self._window.complete(ticket, survivors)
            else:
                log.warning("A group is left out, as fewer than two of its episodes were scored", task=task.id)
                self._window.discard(ticket)
                del self._started[ticket]
                self._order.settle(ticket)
            self._changed.notify_all()


async def evaluate(
    runner: EpisodeRunner, tasks: list[Task], temperature: float, on_done: Callable[[], None]
) -> Metrics:
    """One episode of each task. The caller keeps the weights still meanwhile."""
    episodes = []
    async with asyncio.TaskGroup() as running:
        for task in tasks:
            await runner.slots.acquire()
            episodes.append(running.create_task(_in_slot(runner, task, temperature, None)))
            episodes[-1].add_done_callback(lambda _: on_done())
    scored = [result for episode in episodes if (result := episode.result())]
    if not scored:
        raise LongreinError("Every evaluation episode failed. The warnings above give the causes.")
    return averages("eval", scored) | {"eval/faults": len(tasks) - len(scored)}


def averages(prefix: str, episodes: list[Scored]) -> Metrics:
    values = defaultdict(list)
    for episode in episodes:
        for name, value in (episode.metrics | {"reward": episode.reward}).items():
            values[name].append(value)
    return {f"{prefix}/{name}": fmean(each) for name, each in values.items()} | {f"{prefix}/episodes": len(episodes)}


async def _in_slot(runner: EpisodeRunner, task: Task, temperature: float, group: str | None) -> Scored | None:
    try:
        return await runner.run(task, temperature=temperature, group=group)
    finally:
        runner.slots.release()
