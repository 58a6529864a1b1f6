"""Running episodes: each takes a slot, and is tried again after a fault."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from longrein.harnesses.base import AnyHarness
from longrein.rollout.config import NO_OVERRIDES, EvalOverrides, RolloutConfig
from longrein.rollout.failures import FaultLog
from longrein.tasks.task import Task
from longrein.types.episodes import EpisodeSettings, Outcome, SampleRef
from longrein.types.spans import Span

Slot = AbstractAsyncContextManager[None]
MODEL_SECONDS = "longrein.model_seconds"
"""An attribute of the agent's span."""
_AT_ONCE_SECONDS = 0.01


@dataclass(frozen=True)
class ScoredSample:
    member: SampleRef
    reward: float
    metrics: dict[str, float]
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """Of each stage."""
    policy_rewards: dict[str, float] = field(default_factory=dict)
    source_name: str = ""
    """Its task's."""

    @classmethod
    def of(
        cls, member: SampleRef, outcome: Outcome, seconds: dict[str, float] | None = None, source_name: str = ""
    ) -> "ScoredSample":
        own = outcome.policy_rewards if isinstance(member.turn, str) else {}
        return cls(member, member.reward(outcome) or 0.0, outcome.metrics, seconds or {}, own, source_name)


def rewards_differ(group: Sequence[ScoredSample]) -> bool:
    """The episodes' own, or those of any policy."""
    policies = {"", *(name for each in group for name in each.policy_rewards)}
    return any(len({each.policy_rewards.get(name, each.reward) for each in group}) > 1 for name in policies)


def with_timeout(task: Task, overrides: EvalOverrides) -> Task:
    """Gives a task the evaluation's time limit, unless it has one of its own."""
    return replace(task, timeout=overrides.timeout) if overrides.timeout and not task.timeout else task


class EpisodeWorker(Protocol):
    async def play(self, task: Task, settings: EpisodeSettings, slot: Slot) -> tuple[str, Outcome]:
        """One try, as a stored episode's id and how it ended. It prepares at once, and runs the agent in `slot`."""


@dataclass(eq=False)
class _Try:
    stage: Literal["starting", "ready", "at work", "being graded"] = "starting"
    began: float = math.inf
    """When it got its slot."""
    late: bool = False
    """Whether a slot was free for it before its sandbox was ready."""


class EpisodeRunner:
    def __init__(self, config: RolloutConfig, harness: AnyHarness, player: EpisodeWorker) -> None:
        self.config = config
        self._tries: set[_Try] = set()
        self.faults = FaultLog()
        self.slots = asyncio.Semaphore(config.concurrency)
        self._harness = harness
        self._player = player

    @property
    def running(self) -> int:
        return sum(each.stage == "at work" for each in tuple(self._tries))  # A display asks from its thread.

    @property
    def stages(self) -> str:
        """Where the episodes are, in words."""
        counts = Counter(each.stage for each in tuple(self._tries))
        return ", ".join(f"{count} {stage}" for stage, count in sorted(counts.items()))

    async def run(
        self,
        task: Task,
        *,
        temperature: float,
        group: str | None,
        overrides: EvalOverrides = NO_OVERRIDES,
        admitted: Callable[[], Awaitable[object]] | None = None,
        on_slot: Callable[[], None] = lambda: None,
    ) -> ScoredSample | None:
        """None if every try ended in a fault. An episode without a group is for evaluation.

        Its sandbox is prepared at once. It then waits for `admitted`, and for a slot.
        """
        task = with_timeout(task, overrides)
        settings = EpisodeSettings(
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
        for tries in range(1 + self.config.retries):
            await asyncio.sleep(self.faults.pause(tries))
            self._tries.add(own := _Try())
            try:
                episode_id, outcome = await self._player.play(task, settings, self._slot(own, admitted, on_slot))
            finally:
                self._tries.remove(own)
            if outcome.reward is not None:
                self.faults.note_success()
                return ScoredSample.of(
                    SampleRef(episode_id), outcome, _by_stage(outcome.spans, late=own.late), task.source_name
                )
            oldest = min((each.began for each in self._tries if each.stage == "at work"), default=math.inf)
            self.faults.note(task.id, str(outcome.fault), oldest, outcome.fault_stage or "other")
            if group is not None and task.source_name:
                self.faults.note_source(task.source_name)
        self.faults.note_loss(str(outcome.fault), sum(each.began < math.inf for each in self._tries))
        return None

    @asynccontextmanager
    async def _slot(
        self, own: _Try, admitted: Callable[[], Awaitable[object]] | None, on_slot: Callable[[], None]
    ) -> AsyncIterator[None]:
        own.stage, ready = "ready", time.monotonic()
        if admitted is not None:
            await admitted()
        async with self.slots:
            on_slot()
            own.stage, own.began = "at work", time.monotonic()
            own.late = own.began - ready < _AT_ONCE_SECONDS
            try:
                yield
            finally:
                own.stage = "being graded"


def _by_stage(spans: Sequence[Span], *, late: bool) -> dict[str, float]:
    top = {span.name: span for span in spans if not span.parent}
    if (agent := top.get("agent")) is None:
        return {}
    seconds = {name: top[name].seconds for name in ("sandbox", "queue", "grading", "cleanup") if name in top}
    generation = min(float(agent.attributes.get(MODEL_SECONDS, 0)), agent.seconds)
    tools, held_up = agent.seconds - generation, seconds.get("sandbox", 0) * late
    return seconds | {"generation": generation, "tools": tools, "sandbox_late": held_up}
