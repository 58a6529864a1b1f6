"""Preparing sandboxes ahead of the slots that their episodes will take."""

import asyncio

from longrein.rollout.config import NO_OVERRIDES, EvalOverrides
from longrein.rollout.groups import ScoredSample
from longrein.rollout.runner import EpisodeRunner
from longrein.tasks.task import Task


class SandboxPrefetcher:
    """A starter of episodes that keeps `rollout.prepare_ahead` sandboxes ready for the next slots to come free."""

    def __init__(self, runner: EpisodeRunner, task_group: asyncio.TaskGroup) -> None:
        self._runner = runner
        self._task_group = task_group
        self._slots = asyncio.Semaphore(runner.config.prepare_ahead or runner.config.concurrency)

    async def start(
        self,
        task: Task,
        *,
        temperature: float,
        group: str | None = None,
        admitted: asyncio.Event | None = None,
        overrides: EvalOverrides = NO_OVERRIDES,
    ) -> asyncio.Task[ScoredSample | None]:
        """Wait until there is room for another sandbox, and start an episode as `EpisodeRunner.run` does."""
        await self._slots.acquire()
        holds_slot = True

        def release_place() -> None:
            """Make room at the episode's first slot, or at its end if it never got one."""
            nonlocal holds_slot
            if holds_slot:
                holds_slot = False
                self._slots.release()

        work = self._runner.run(
            task, temperature=temperature, group=group, overrides=overrides, admitted=admitted, on_slot=release_place
        )
        episode = self._task_group.create_task(work)
        episode.add_done_callback(lambda _: release_place())
        return episode
