"""Groups for the trainer, made while it trains."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from statistics import fmean

from longrein.rollout.groups import MIN_GROUP_SIZE, ScoredSample, rewards_differ
from longrein.rollout.prefetch import SandboxPrefetcher
from longrein.rollout.runner import EpisodeRunner
from longrein.rollout.staleness import StalenessWindow
from longrein.rollout.task_order import SamplerState, TaskOrder
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics
from longrein.types.versions import Version


@dataclass(kw_only=True)
class _ScheduledGroup:
    """The episodes of one task, from when the task is issued until the group is trained or left out."""

    id: int
    task: Task
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the staleness bound lets its agents begin."""
    episodes: list[asyncio.Task[ScoredSample | None]] = field(default_factory=list)
    bookkeeping: list[asyncio.Task[None]] = field(default_factory=list)
    """The tasks that wait to admit it, and to collect its scores."""

    def cancel(self) -> None:
        for work in (*self.bookkeeping, *self.episodes):
            work.cancel()


class RolloutScheduler:
    """The `GroupSource` that runs its own episodes, while the trainer trains.

    `produce` issues one task after another, and starts a group of episodes for each. Their sandboxes are prepared at
    once, but their agents begin only when the `StalenessWindow` admits the group. When all have ended, the group waits
    in the window for `next_batch`. It is left out instead if too few of its episodes were scored, if dynamic sampling
    finds its rewards equal, or if it has become too old under `on_stale = "drop"`.
    """

    activity = "waiting for episodes"

    def __init__(
        self, runner: EpisodeRunner, order: TaskOrder, *, step: int, last_step: int, discards: int = 0
    ) -> None:
        """Begin after `step` steps. One step may leave out `discards` batches of groups whose rewards are equal."""
        self._runner = runner
        self._order = order
        self._config = runner.config
        self._window = StalenessWindow[list[ScoredSample]](
            batch=self._config.groups_per_step,
            max_staleness=self._config.max_staleness,
            step=step,
            last_step=last_step,
            waits=self._config.on_stale == "wait",
        )
        self._window_changed = asyncio.Condition()
        self._admission_queue = asyncio.Lock()
        self._groups: dict[int, _ScheduledGroup] = {}
        self._admitted_at: dict[int, float] = {}
        """When each group was admitted. A group stays here until its step is over, so that its episodes are kept."""
        self._in_training: list[int] = []
        self._max_dropped_equal = discards * self._config.groups_per_step
        self._dropped_equal = 0
        self._completed_seconds: list[float] = []
        self._dropped_stale_seconds: list[float] = []
        """How long each group had run that was dropped as too old."""

    @property
    def position(self) -> SamplerState:
        """The place in the order of tasks."""
        return self._order.position

    @property
    def running(self) -> int:
        """The number of episodes that are running now."""
        return self._runner.running

    def needed_since(self) -> float:
        """Return when the oldest episode that is still to be trained began."""
        return min(self._admitted_at.values(), default=time.time())

    def take_metrics(self) -> Metrics:
        """Return the metrics of what has happened since the last call."""
        metrics: Metrics = {}
        if self._max_dropped_equal:
            metrics["train/dropped_equal"] = self._dropped_equal
        self._dropped_equal = 0
        if self._config.on_stale == "drop":
            metrics["train/dropped_stale"] = len(self._dropped_stale_seconds)
        for name, seconds in (("group", self._completed_seconds), ("dropped", self._dropped_stale_seconds)):
            if seconds:
                metrics[f"time/{name}_mean"] = fmean(seconds)
                metrics[f"time/{name}_max"] = max(seconds)
            seconds.clear()
        return metrics | self._runner.faults.take_metrics()

    async def produce(self) -> None:
        """Start one group after another, as fast as there is room for their sandboxes, until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            prefetcher = SandboxPrefetcher(self._runner, task_group)
            while True:
                await self._start_group(task_group, prefetcher)

    async def next_batch(self) -> list[list[ScoredSample]]:
        """Wait for the groups of one step."""
        for group_id in self._in_training:
            del self._admitted_at[group_id]
        self._in_training = []
        async with self._window_changed:
            while (batch := self._window.take()) is None:
                await self._window_changed.wait()
            for group_id in self._window.overdue():
                self._dropped_stale_seconds.append(time.time() - self._admitted_at[group_id])
                self._groups[group_id].cancel()
                self._leave_out(group_id)
                self._window_changed.notify_all()
        for group_id, samples in batch.items():
            del self._groups[group_id]
            self._order.settle(group_id, [sample.reward for sample in samples])
        self._in_training = list(batch)
        return list(batch.values())

    async def engines_reached(self, version: Version) -> None:
        """Note the new version, which may let more groups start."""
        async with self._window_changed:
            self._window.sampling_step = version.step
            self._window_changed.notify_all()

    async def batch_ended(self, *versions: Version) -> None:
        """Note the versions that the trainers now hold."""
        if not versions:
            async with self._window_changed:
                self._window.untake()
                self._window_changed.notify_all()

    async def _start_group(self, task_group: asyncio.TaskGroup, prefetcher: SandboxPrefetcher) -> None:
        group_id, task = self._order.issue()
        group = _ScheduledGroup(id=group_id, task=task)
        self._groups[group_id] = group
        group.bookkeeping.append(task_group.create_task(self._admit(group)))
        stored_name = secrets.token_hex(8)  # Unlike the id, it is not used again after a resume.
        for _ in range(self._config.group_size):
            episode = await prefetcher.start(
                task, temperature=self._config.temperature, group=stored_name, admitted=group.admitted
            )
            group.episodes.append(episode)
            if group_id not in self._groups:  # It was dropped before the last of its episodes began.
                episode.cancel()
                return
        group.bookkeeping.append(task_group.create_task(self._collect(group)))

    async def _admit(self, group: _ScheduledGroup) -> None:
        async with self._admission_queue:
            async with self._window_changed:
                await self._window_changed.wait_for(lambda: self._window.has_room)
            # A group is as old as the weights when a slot is free for it, not when it began to wait.
            async with self._runner.slots:
                self._window.admit(group.id)
                self._admitted_at[group.id] = time.time()
                group.admitted.set()
            await asyncio.sleep(0)  # Its episodes queue for their slots before the next group looks for one.

    async def _collect(self, group: _ScheduledGroup) -> None:
        await asyncio.wait(group.episodes)
        await group.admitted.wait()  # If no sandbox could be prepared, its episodes have ended without waiting for it.
        samples = []
        for episode in group.episodes:
            if episode.cancelled() or episode.exception() is not None:
                continue
            sample = episode.result()
            if sample is not None:
                samples.append(sample)

        async with self._window_changed:
            if len(samples) < MIN_GROUP_SIZE:
                log.warning("A group is left out, as fewer than two of its episodes were scored", task=group.task.id)
                self._leave_out(group.id)
            elif self._dropped_equal < self._max_dropped_equal and not rewards_differ(samples):
                self._leave_out(group.id, rewards=[sample.reward for sample in samples])
                self._dropped_equal += 1
                if self._dropped_equal == self._max_dropped_equal:
                    log.warning(f"{self._dropped_equal} groups had equal rewards, so this step takes such groups too.")
            else:
                self._window.complete(group.id, samples)
                self._completed_seconds.append(time.time() - self._admitted_at[group.id])
            self._window_changed.notify_all()

    def _leave_out(self, group_id: int, *, rewards: list[float] | None = None) -> None:
        self._window.discard(group_id)
        del self._groups[group_id]
        del self._admitted_at[group_id]
        self._order.settle(group_id, rewards)
