"""Scoring the held-out tasks by running episodes on them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from longrein.orchestrator.state import Phase, RunState
from longrein.rollout.averages import stage_seconds
from longrein.rollout.config import EvalOverrides
from longrein.rollout.evaluation import HeldOutSet, run_all, summary
from longrein.rollout.groups import ScoredSample
from longrein.rollout.runner import EpisodeRunner
from longrein.tasks.task import Task
from longrein.telemetry.metrics import Metrics

ScoresByTask = Mapping[str, Sequence[ScoredSample]]


class Evaluator:
    """Runs the held-out sets, and gives their figures. Its caller keeps the weights still meanwhile."""

    def __init__(
        self,
        runner: EpisodeRunner,
        sets: Sequence[HeldOutSet],
        state: RunState,
        *,
        fingerprint: int,
        times_stages: bool = False,
    ) -> None:
        """`fingerprint` is a digest of all that the scores depend on, but for the model.

        `times_stages` adds how long each stage of an episode took. In training, those keys are the training episodes'.
        """
        self._runner = runner
        self._sets = sets
        self._state = state
        self._fingerprint = fingerprint
        self._times_stages = times_stages
        self._episodes_wanted = sum(len(held_out.tasks) * held_out.samples for held_out in sets)
        self._episodes_done = 0

    async def evaluate(self, earlier: ScoresByTask | None = None) -> Metrics:
        """Run the episodes, but for those that a stopped evaluation has scored already, which are in `earlier`."""
        started = time.monotonic()
        earlier = earlier or {}
        pending = self._pending_tasks(earlier)
        self._episodes_done = self._episodes_wanted - sum(len(tasks) for tasks in pending.values())
        if earlier:  # The setup has worked, so faults from now on do not show that it is broken.
            self._runner.faults.note_success()

        self._state.phase = Phase.EVALUATING
        new: dict[str, list[ScoredSample]] = {}
        with self._state.showing(self):
            for (temperature, overrides), tasks in pending.items():
                new |= await run_all(self._runner, tasks, temperature, self._count_episode, overrides)

        scores = {task_id: [*earlier.get(task_id, ()), *new.get(task_id, ())] for task_id in {*earlier, *new}}
        metrics = await asyncio.to_thread(summary, self._sets, scores)
        if self._times_stages:
            metrics |= stage_seconds(episode for episodes in new.values() for episode in episodes)
        self._state.evaluation_seconds = time.monotonic() - started
        return metrics | {"time/eval": self._state.evaluation_seconds, "eval/fingerprint": self._fingerprint}

    @property
    def running(self) -> int:
        """The number of episodes that are running now."""
        return self._runner.running

    def describe(self) -> str:
        """Say how far the evaluation is."""
        return with_stages(f"evaluating, {self._episodes_done} of {self._episodes_wanted}", self._runner)

    def _pending_tasks(self, earlier: ScoresByTask) -> dict[tuple[float, EvalOverrides], list[Task]]:
        """List a task once for each episode that it lacks, grouped by temperature and limits."""
        pending = defaultdict[tuple[float, EvalOverrides], list[Task]](list)
        for held_out in self._sets:
            for sample in range(held_out.samples):
                unscored = [task for task in held_out.tasks if sample >= len(earlier.get(task.id, ()))]
                pending[held_out.temperature, held_out.overrides] += unscored
        return pending

    def _count_episode(self) -> None:
        self._episodes_done += 1


def with_stages(description: str, runner: EpisodeRunner | None) -> str:
    """Add to a description how many of the runner's episodes are at each stage."""
    stages = runner.stages if runner else ""
    return f"{description} ({stages})" if stages else description
