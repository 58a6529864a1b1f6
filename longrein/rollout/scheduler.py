"""Groups for the trainer, made while it trains."""

import asyncio
import functools
import secrets
import time
from statistics import fmean
from typing import Any, Protocol

from longrein.rollout.config import NO_OVERRIDES, EvalOverrides
from longrein.rollout.runner import EpisodeRunner, ScoredSample, rewards_differ
from longrein.rollout.staleness import StalenessWindow
from longrein.rollout.task_order import SamplerState, TaskOrder
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics
from longrein.types.versions import Version


class Stream(Protocol):
    """Where a training loop gets its groups."""

    @property
    def position(self) -> SamplerState: ...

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

    async def next_batch(self) -> list[list[ScoredSample]]: ...

    async def engines_reached(self, version: Version) -> None: ...

    async def batch_ended(self, *versions: Version) -> None:
        """The trainers hold these now. With none, the last batch moved no weight and its step needs another."""


class SandboxPrefetcher:
    """Starts episodes early, so that their sandboxes are ready when a slot comes free."""

    def __init__(self, runner: EpisodeRunner, tasks: asyncio.TaskGroup) -> None:
        self._runner, self._tasks = runner, tasks
        self._places = asyncio.Semaphore(runner.config.prepare_ahead or runner.config.concurrency)

    async def start(
        self,
        task: Task,
        temperature: float,
        group: str | None = None,
        admitted: asyncio.Event | None = None,
        overrides: EvalOverrides = NO_OVERRIDES,
    ) -> asyncio.Task[ScoredSample | None]:
        await self._places.acquire()
        leave = functools.cache(self._places.release)  # Once: at its first slot, or at its end if it never got one.
        work = self._runner.run(
            task,
            temperature=temperature,
            group=group,
            overrides=overrides,
            admitted=admitted.wait if admitted else None,
            on_slot=leave,
        )
        episode = self._tasks.create_task(work)
        episode.add_done_callback(lambda _: leave())
        return episode


class RolloutScheduler:
    activity = "waiting for episodes"

    def __init__(
        self, runner: EpisodeRunner, order: TaskOrder, *, step: int, last_step: int, discards: int = 0
    ) -> None:
        """`discards` is how many batches of groups with equal rewards one step may leave out."""
        self._order = order
        self._runner = runner
        self._config = config = runner.config
        self._window = StalenessWindow[list[ScoredSample]](
            batch=config.groups_per_step,
            max_staleness=config.max_staleness,
            step=step,
            last_step=last_step,
            waits=config.on_stale == "wait",
        )
        self._work: dict[int, list[asyncio.Task[Any]]] = {}
        self._seconds: dict[str, list[float]] = {"group": [], "dropped": []}
        """How long groups took, and how long those that were dropped had run."""
        self._changed = asyncio.Condition()
        self._turnstile = asyncio.Lock()
        self._started: dict[int, float] = {}
        self._in_training: list[int] = []
        self._may_discard, self._discarded = discards * config.groups_per_step, 0

    @property
    def position(self) -> SamplerState:
        return self._order.position

    @property
    def running(self) -> int:
        return self._runner.running

    def take_metrics(self) -> Metrics:
        metrics: Metrics = {"train/dropped_equal": self._discarded} if self._may_discard else {}
        self._discarded = 0
        if self._config.on_stale == "drop":
            metrics["train/dropped_stale"] = len(self._seconds["dropped"])
        for name, seconds in self._seconds.items():
            if seconds:
                metrics |= {f"time/{name}_mean": fmean(seconds), f"time/{name}_max": max(seconds)}
            seconds.clear()
        return metrics | self._runner.faults.take_metrics()

    def needed_since(self) -> float:
        return min(self._started.values(), default=time.time())

    async def produce(self) -> None:
        """Prepares groups ahead, and lets each begin when there is room for it. Runs until it is cancelled."""
        async with asyncio.TaskGroup() as groups:
            ahead = SandboxPrefetcher(self._runner, groups)
            while True:
                (ticket, task), admitted, group_id = self._order.issue(), asyncio.Event(), secrets.token_hex(8)
                work = self._work[ticket] = [groups.create_task(self._admit(ticket, admitted))]
                for _ in range(self._config.group_size):
                    episode = await ahead.start(task, self._config.temperature, group_id, admitted)
                    work.append(episode)
                    if ticket not in self._work:  # It was dropped before the last of its episodes began.
                        episode.cancel()
                        break
                else:
                    work.append(groups.create_task(self._collect(ticket, task, list(work))))

    async def _admit(self, ticket: int, admitted: asyncio.Event) -> None:
        async with self._turnstile:
            async with self._changed:
                await self._changed.wait_for(lambda: self._window.has_room)
            # A group is as old as the weights when a slot is free for it, not when it began to wait.
            async with self._runner.slots:
                self._window.admit(ticket)
                self._started[ticket] = time.time()
                admitted.set()
            await asyncio.sleep(0)  # Its episodes queue for their slots before the next group looks for one.

    async def next_batch(self) -> list[list[ScoredSample]]:
        for ticket in self._in_training:
            del self._started[ticket]
        async with self._changed:
            while (batch := self._window.take()) is None:
                await self._changed.wait()
            for ticket in self._window.overdue():
                self._seconds["dropped"].append(time.time() - self._started[ticket])
                for work in self._work[ticket]:
                    work.cancel()
                self._discard(ticket, None)
                self._changed.notify_all()
        for ticket, group in batch.items():
            del self._work[ticket]
            self._order.settle(ticket, [scored.reward for scored in group])
        self._in_training = list(batch)
        return list(batch.values())

    async def engines_reached(self, version: Version) -> None:
        async with self._changed:
            self._window.sampling_step = version.step
            self._changed.notify_all()

    async def batch_ended(self, *versions: Version) -> None:
        if not versions:
            async with self._changed:
                self._window.untake()
                self._changed.notify_all()

    async def _collect(self, ticket: int, task: Task, episodes: list[asyncio.Task[Any]]) -> None:
        await asyncio.wait(episodes)
        survivors = [scored for e in episodes if not e.cancelled() and not e.exception() and (scored := e.result())]
        async with self._changed:
            rewards = [scored.reward for scored in survivors]
            if len(survivors) < 2:
                log.warning("A group is left out, as fewer than two of its episodes were scored", task=task.id)
                self._discard(ticket, None)
            elif not rewards_differ(survivors) and self._discarded < self._may_discard:
                self._discard(ticket, rewards)
                self._discarded += 1
                if self._discarded == self._may_discard:
                    log.warning(f"{self._discarded} groups had equal rewards, so this step takes such groups too.")
            else:
                self._window.complete(ticket, survivors)
                self._seconds["group"].append(time.time() - self._started[ticket])
            self._changed.notify_all()

    def _discard(self, ticket: int, rewards: list[float] | None) -> None:
        self._window.discard(ticket)
        del self._started[ticket], self._work[ticket]
        self._order.settle(ticket, rewards)
