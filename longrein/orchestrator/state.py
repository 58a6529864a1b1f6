"""How far a run has come, and what it has been asked to do. The run writes it, and those who watch read it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from longrein.orchestrator.callbacks import Wish
from longrein.orchestrator.status import ControlCommand
from longrein.rollout.averages import stage_seconds
from longrein.rollout.config import EvalOverrides
from longrein.rollout.evaluation import HeldOutSet, run_all, summary
from longrein.rollout.groups import GroupSource, ScoredSample
from longrein.rollout.online import OnlineGroupSource
from longrein.rollout.runner import EpisodeRunner
from longrein.tasks.task import Task
from longrein.telemetry.metrics import Metrics, MetricsFile

T = TypeVar("T")


class Ordered(Exception):
    """An order has ended a wait, before the step moved any weight."""


@dataclass
class Progress:
    on_line: Callable[[Metrics], None] = lambda _: None
    """Gets each line of `metrics.jsonl`."""
    on_gateway: Callable[[str], None] = lambda _: None
    """Gets the URL for agents that run elsewhere."""
    activity: str | None = "checking the config"
    """None while the run waits for its stream."""
    step: int = 0
    steps: int = 0
    saved_step: int | None = None
    """Where a resume would start. None before there is a run to resume."""
    latest: Metrics = field(default_factory=dict)
    runner: EpisodeRunner | None = None
    stream: GroupSource | None = None
    measure: Callable[[], Metrics] = dict
    """Gives what is added to each line."""
    line_sinks: list[Callable[[Metrics], None]] = field(default_factory=list)
    episode_sinks: list[Callable[[str], None]] = field(default_factory=list)
    wanted: set[Wish] = field(default_factory=set)
    pausing: bool = False
    paused: bool = False
    saving: int = 0
    """Checkpoints that are being written."""
    stop_at_once: asyncio.Event = field(default_factory=asyncio.Event)
    """Once it is set, a run that is ending does not wait for them."""
    ordered: asyncio.Event = field(default_factory=asyncio.Event)
    step_began: float = field(default_factory=time.monotonic)
    _step_ends: list[float] = field(default_factory=list)
    _evaluation_seconds: float = 0
    _episodes_ended: int = 0

    @property
    def doing(self) -> str:
        doing = self.activity or (self.stream.activity if self.stream else "")
        return (
            f"{doing} ({stages})" if self._awaits_episodes and self.runner and (stages := self.runner.stages) else doing
        )

    @property
    def advances(self) -> object:
        """It changes whenever what the loop waits for moves."""
        return self.step, self.activity, self._awaits_episodes and self._episodes_ended

    @property
    def waits_for_others(self) -> bool:
        return self.paused or (self.activity is None and isinstance(self.stream, OnlineGroupSource))

    @property
    def _awaits_episodes(self) -> bool:
        return self.activity is None or self.activity.startswith("evaluating")

    @property
    def running(self) -> int | None:
        """How many episodes are. None for a run that has none."""
        return source.running if (source := self.stream or self.runner) else None

    @property
    def seconds_left(self) -> float | None:
        recent = self._step_ends[-11:]
        if len(recent) < 2:
            return None
        pace = (recent[-1] - recent[0]) / (len(recent) - 1)
        return max(0, pace * (self.steps - self.step) + self._evaluation_seconds - (time.monotonic() - recent[-1]))

    def reached(self, step: int) -> None:
        self.step, self.step_began = step, time.monotonic()
        self._step_ends.append(self.step_began)

    def gauges(self) -> dict[str, float]:
        return {"step": self.step, "steps": self.steps, "episodes_running": self.running or 0, "paused": self.paused}

    def write_line(self, file: MetricsFile, step: int, metrics: Metrics) -> Metrics:
        line = file.append(step, metrics | self.measure())
        self.latest = self.latest | line
        for sink in self.line_sinks:
            sink(line)
        return line

    def episode_ended(self, episode_id: str) -> None:
        self._episodes_ended += 1
        for sink in self.episode_sinks:
            sink(episode_id)

    def order(self, order: ControlCommand) -> None:
        """It takes effect at the end of the present step."""
        if order in ("pause", "resume"):
            self.pausing = order == "pause"
            self._step_ends.clear()  # A pause says nothing of the pace.
        else:
            self.wanted.add("stop" if order == "stop" else "save")
        self.ordered.set()

    async def unless_ordered(self, work: Awaitable[T]) -> T:
        """For a wait that may have no end, such as for agents that run elsewhere."""
        waiting = asyncio.ensure_future(work)
        waiting.add_done_callback(lambda _: self.ordered.set())
        try:
            while not waiting.done():
                if self.pausing or self.wanted & {"save", "stop"}:
                    raise Ordered
                self.ordered.clear()
                await self.ordered.wait()
            return waiting.result()
        finally:
            waiting.cancel()

    async def evaluate(self, sets: Sequence[HeldOutSet], earlier: Mapping[str, list[ScoredSample]] = {}) -> Metrics:
        """`earlier` has the episodes that a stopped evaluation has scored already."""
        assert self.runner is not None
        started = time.monotonic()
        pending = defaultdict[tuple[float, EvalOverrides], list[Task]](list)
        for held_out in sets:
            for sample in range(held_out.samples):
                unscored = [task for task in held_out.tasks if sample >= len(earlier.get(task.id, ()))]
                pending[held_out.temperature, held_out.overrides] += unscored
        wanted = sum(len(held_out.tasks) * held_out.samples for held_out in sets)
        done = wanted - sum(map(len, pending.values()))
        self.activity = f"evaluating, {done} of {wanted}"

        def count() -> None:
            nonlocal done
            done += 1
            self.activity = f"evaluating, {done} of {wanted}"

        if earlier:
            self.runner.faults.note_success()
        new: dict[str, list[ScoredSample]] = {}
        for (temperature, overrides), tasks in pending.items():
            new |= await run_all(self.runner, tasks, temperature, count, overrides)
        stages = {} if self.stream else stage_seconds(episode for episodes in new.values() for episode in episodes)
        scored = {task_id: [*earlier.get(task_id, ()), *new.get(task_id, ())] for task_id in {*earlier, *new}}
        metrics = await asyncio.to_thread(summary, sets, scored)
        self._evaluation_seconds = time.monotonic() - started
        return metrics | stages | {"time/eval": self._evaluation_seconds}
