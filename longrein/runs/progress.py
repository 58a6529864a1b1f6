"""How far a run has come. The run writes it, and a display reads it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from longrein.rollout.episodes import EpisodeRunner, Scored
from longrein.rollout.evaluation import run_all, summary
from longrein.rollout.stream import Stream
from longrein.runs.config import EvalConfig
from longrein.tasks.task import Task
from longrein.telemetry.metrics import Metrics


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
    stream: Stream | None = None
    _step_ends: list[float] = field(default_factory=list)
    _evaluation_seconds: float = 0

    @property
    def seconds_left(self) -> float | None:
        recent = self._step_ends[-11:]
        if len(recent) < 2:
            return None
        pace = (recent[-1] - recent[0]) / (len(recent) - 1)
        return max(0, pace * (self.steps - self.step) + self._evaluation_seconds - (time.monotonic() - recent[-1]))

    def reached(self, step: int) -> None:
        self.step = step
        self._step_ends.append(time.monotonic())

    async def evaluate(
        self, tasks: list[Task], config: EvalConfig, earlier: Mapping[str, list[Scored]] = {}
    ) -> Metrics:
        """`earlier` has the episodes that a stopped evaluation has scored already."""
        assert self.runner is not None
        pending = [
            task for sample in range(config.samples) for task in tasks if sample >= len(earlier.get(task.id, ()))
        ]
        started, wanted = time.monotonic(), len(tasks) * config.samples
        done = wanted - len(pending) - 1

        def count() -> None:
            nonlocal done
            done += 1
            self.activity = f"evaluating, {done} of {wanted}"

        if earlier:
            self.runner.faults.note_success()
        count()
        new = await run_all(self.runner, pending, config.temperature, count)
        scored = {task.id: [*earlier.get(task.id, ()), *new.get(task.id, ())] for task in tasks}
        metrics = summary(scored, wanted, config.samples, config.pass_mark)
        self._evaluation_seconds = time.monotonic() - started
        return metrics | {"time/eval": self._evaluation_seconds}
