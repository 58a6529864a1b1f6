"""Batches of the episodes that another run has stored."""

from statistics import fmean

from longrein.orchestrator.policy_runtime import StepResult, Versions
from longrein.rollout.groups import ScoredSample
from longrein.rollout.task_order import SamplerState
from longrein.telemetry.metrics import Metrics
from longrein.types.episodes import Group


class ReplaySource:
    """The source of `longrein replay`. It takes the groups in order, and starts again after the last."""

    def __init__(self, groups: list[list[ScoredSample]], groups_per_step: int, sampler_state: SamplerState) -> None:
        self._groups = groups
        self._groups_per_step = groups_per_step
        self._taken: int = sampler_state.sampler.get("taken", 0)
        self._batch: list[list[ScoredSample]] = []

    @property
    def sampler_state(self) -> SamplerState:
        """How much of the stored run has been taken."""
        return SamplerState(sampler={"taken": self._taken})

    async def next_batch(self) -> list[Group]:
        """Return the next stored groups."""
        numbers = range(self._taken, self._taken + self._groups_per_step)
        self._batch = [self._groups[number % len(self._groups)] for number in numbers]
        self._taken += self._groups_per_step
        return [tuple(sample.ref for sample in group) for group in self._batch]

    async def versions_published(self, versions: Versions) -> None:
        """Do nothing, as the data does not depend on the weights."""

    async def batch_ended(self, result: StepResult) -> Metrics:
        """Return the figures of the batch's episodes."""
        return {"train/reward": fmean(sample.reward for group in self._batch for sample in group)}
