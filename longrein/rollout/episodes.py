"""Running episodes: each takes a slot, and is tried again after a fault."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from longrein.core.episodes import EpisodeSettings, Member, Outcome
from longrein.harnesses.harness import AnyHarness
from longrein.rollout.config import RolloutConfig
from longrein.rollout.faults import FaultLog
from longrein.tasks.task import Task

Slot = AbstractAsyncContextManager[None]


@dataclass(frozen=True)
class Scored:
    member: Member
    reward: float
    metrics: dict[str, float]


class Player(Protocol):
    async def play(self, task: Task, settings: EpisodeSettings, slot: Slot) -> tuple[str, Outcome]:
        """One try, as a stored episode's id and how it ended. It prepares at once, and runs the agent in `slot`."""


class EpisodeRunner:
    def __init__(self, config: RolloutConfig, harness: AnyHarness, player: Player) -> None:
        self.config = config
        self._started: dict[object, float] = {}
        """When each agent that is running began."""
        self.faults = FaultLog()
        self.slots = asyncio.Semaphore(config.concurrency)
        self._harness = harness
        self._player = player

    @property
    def running(self) -> int:
        return len(self._started)

    async def run(
        self,
        task: Task,
        *,
        temperature: float,
        group: str | None,
        admitted: Callable[[], Awaitable[object]] | None = None,
        on_slot: Callable[[], None] = lambda: None,
    ) -> Scored | None:
        """None if every try ended in a fault. An episode without a group is for evaluation.

        Its sandbox is prepared at once. It then waits for `admitted`, and for a slot.
        """
        limits, side = (self.config.max_tokens, self.config.max_turns), tuple(self._harness.side_calls)
        settings = EpisodeSettings(task.id, group, group is None, temperature, *limits, side, self._harness.side_model)
        for tries in range(1 + self.config.retries):
            await asyncio.sleep(self.faults.pause(tries))
            episode_id, outcome = await self._player.play(task, settings, self._slot(admitted, on_slot))
            if outcome.reward is not None:
                self.faults.note_success()
                return Scored(Member(episode_id), outcome.reward, outcome.metrics)
            self.faults.note(task.id, str(outcome.fault), min(self._started.values(), default=math.inf))
        return None

    @asynccontextmanager
    async def _slot(
        self, admitted: Callable[[], Awaitable[object]] | None, on_slot: Callable[[], None]
    ) -> AsyncIterator[None]:
        if admitted is not None:
            await admitted()
        async with self.slots:
            on_slot()
            self._started[key := object()] = time.monotonic()
            try:
                yield
            finally:
                del self._started[key]
