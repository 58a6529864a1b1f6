"""Running episodes: each takes a slot while its agent works, and is tried again after a fault."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum

from longrein.harnesses.base import AnyHarness
from longrein.rollout.attempt import MODEL_SECONDS, AttemptResult, EpisodeAttempt, EpisodeWorker
from longrein.rollout.config import NO_OVERRIDES, EvalOverrides, RolloutConfig
from longrein.rollout.failures import FaultLog
from longrein.rollout.groups import ScoredSample
from longrein.tasks.task import Task
from longrein.types.episodes import EpisodeSettings, SampleRef
from longrein.types.spans import Span

_NO_WAIT_SECONDS = 0.01
"""An episode that gets its slot this soon after its sandbox was ready was held up by the sandbox."""


class AttemptStage(StrEnum):
    """How far an attempt has come. The values are what a person sees in the run's status."""

    PREPARING = "starting"
    QUEUED = "ready"
    RUNNING = "at work"
    GRADING = "being graded"


class EpisodeRunner:
    """The owner of a run's slots, which takes each episode through its worker and retries it after a fault.

    At most `rollout.concurrency` agents run at a time. Preparing and grading take no slot. If faults go on for so long
    that they will not pass, `run` raises, which stops the run.
    """

    def __init__(self, config: RolloutConfig, harness: AnyHarness, worker: EpisodeWorker) -> None:
        self.config = config
        self.faults = FaultLog()
        self.slots = asyncio.Semaphore(config.concurrency)
        self._harness = harness
        self._worker = worker
        self._stages: dict[EpisodeAttempt, AttemptStage] = {}
        self._started_at: dict[EpisodeAttempt, float] = {}
        """When each attempt got its slot. Those that are still to get one are not here."""

    @property
    def running(self) -> int:
        """The number of agents that are at work now."""
        return self._stage_counts()[AttemptStage.RUNNING]

    @property
    def stages(self) -> str:
        """A summary of where the episodes are, such as "2 at work, 4 starting"."""
        return ", ".join(f"{count} {stage}" for stage, count in sorted(self._stage_counts().items()))

    async def run(
        self,
        task: Task,
        *,
        temperature: float,
        group: str | None,
        overrides: EvalOverrides = NO_OVERRIDES,
        admitted: asyncio.Event | None = None,
        on_slot: Callable[[], None] = lambda: None,
    ) -> ScoredSample | None:
        """Run one episode, and return its score, or None if every attempt ended in a fault.

        An episode without a `group` is for evaluation. Its sandbox is prepared at once. It then waits for `admitted`
        and for a slot, and calls `on_slot` when it has one.
        """
        task = with_timeout(task, overrides)
        settings = self._settings(task, temperature, group, overrides)
        for failures in range(1 + self.config.retries):
            await asyncio.sleep(self.faults.retry_delay(failures))
            result, sandbox_was_late = await self._attempt(task, settings, admitted, on_slot)
            outcome = result.outcome
            if outcome.reward is not None:
                self.faults.note_success()
                return ScoredSample.of(
                    SampleRef(result.episode_id),
                    outcome,
                    stage_seconds=_seconds_by_stage(outcome.spans, sandbox_was_late=sandbox_was_late),
                    source_name=task.source_name,
                )
            self.faults.note_fault(task.id, str(outcome.fault), self._oldest_running(), outcome.fault_stage or "other")
            if group is not None and task.source_name:
                self.faults.note_source_fault(task.source_name)
        self.faults.note_lost_episode(str(outcome.fault), pending=len(self._started_at))
        return None

    async def _attempt(
        self, task: Task, settings: EpisodeSettings, admitted: asyncio.Event | None, on_slot: Callable[[], None]
    ) -> tuple[AttemptResult, bool]:
        """Make one attempt. Return its result, and whether a slot was free for it before its sandbox was ready."""
        sandbox_was_late = False
        async with self._worker.attempt(task, settings) as attempt:
            try:
                self._stages[attempt] = AttemptStage.PREPARING
                if await attempt.prepare():
                    self._stages[attempt] = AttemptStage.QUEUED
                    prepared_at = time.monotonic()
                    if admitted is not None:
                        await admitted.wait()
                    async with self.slots:
                        on_slot()
                        self._stages[attempt] = AttemptStage.RUNNING
                        self._started_at[attempt] = time.monotonic()
                        sandbox_was_late = self._started_at[attempt] - prepared_at < _NO_WAIT_SECONDS
                        await attempt.run()
                    self._stages[attempt] = AttemptStage.GRADING
                return await attempt.grade(), sandbox_was_late
            finally:
                del self._stages[attempt]
                self._started_at.pop(attempt, None)

    def _settings(self, task: Task, temperature: float, group: str | None, overrides: EvalOverrides) -> EpisodeSettings:
        return EpisodeSettings(
            task=task.id,
            group=group,
            evaluation=group is None,
            temperature=temperature,
            top_p=overrides.top_p,
            top_k=overrides.top_k,
            presence_penalty=overrides.presence_penalty,
            max_tokens=overrides.max_tokens or self.config.max_tokens,
            max_turns=overrides.max_turns or self.config.max_turns,
            side_calls=tuple(self._harness.side_calls),
            side_model=self._harness.side_model,
        )

    def _stage_counts(self) -> Counter[AttemptStage]:
        return Counter(tuple(self._stages.values()))  # A display asks from its own thread, hence the copy.

    def _oldest_running(self) -> float:
        """Return when the longest-running agent started, or infinity if none is at work."""
        running = [attempt for attempt, stage in self._stages.items() if stage is AttemptStage.RUNNING]
        return min((self._started_at[attempt] for attempt in running), default=math.inf)


def with_timeout(task: Task, overrides: EvalOverrides) -> Task:
    """Give a task the evaluation's time limit, unless it has one of its own."""
    if overrides.timeout and not task.timeout:
        return replace(task, timeout=overrides.timeout)
    return task


def _seconds_by_stage(spans: Sequence[Span], *, sandbox_was_late: bool) -> dict[str, float]:
    top_spans = {span.name: span for span in spans if not span.parent}
    agent = top_spans.get("agent")
    if agent is None:
        return {}
    seconds: dict[str, float] = {}
    for name in ("sandbox", "queue", "grading", "cleanup"):
        if name in top_spans:
            seconds[name] = top_spans[name].seconds
    seconds["generation"] = min(float(agent.attributes.get(MODEL_SECONDS, 0)), agent.seconds)
    seconds["tools"] = agent.seconds - seconds["generation"]
    seconds["sandbox_late"] = seconds.get("sandbox", 0.0) if sandbox_was_late else 0.0
    return seconds
