"""Scored samples, and the groups in which their rewards are compared."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from longrein.rollout.task_order import SamplerState
from longrein.telemetry.metrics import Metrics
from longrein.types.episodes import Outcome, SampleRef
from longrein.types.versions import Version

MIN_GROUP_SIZE = 2
"""An advantage compares rewards, so a sample that is alone cannot be trained."""


@dataclass(frozen=True, kw_only=True)
class ScoredSample:
    """An episode, or a part of one, that has a reward. Its tokens stay in the trajectory store."""

    ref: SampleRef
    outcome: Outcome
    """The episode's rewards and metrics."""
    stage_seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """How long each stage of the episode took, if it was run by this process's runner."""
    source_name: str = ""
    """The name under which its task's figures are reported."""

    @classmethod
    def of(
        cls, ref: SampleRef, outcome: Outcome, *, stage_seconds: dict[str, float] | None = None, source_name: str = ""
    ) -> Self:
        """Make a sample without the outcome's logs, spans and token rewards, as thousands may wait in memory."""
        rewards = Outcome(
            reward=outcome.reward,
            turn_rewards=outcome.turn_rewards,
            policy_rewards=outcome.policy_rewards,
            metrics=outcome.metrics,
        )
        return cls(ref=ref, outcome=rewards, stage_seconds=stage_seconds or {}, source_name=source_name)

    @property
    def reward(self) -> float:
        """The reward that counts for every policy that has none of its own."""
        return self.ref.reward(self.outcome) or 0.0

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were stored with the episode."""
        return self.outcome.metrics

    def reward_for(self, policy: str) -> float:
        """Return the reward that counts for a policy."""
        return self.ref.reward(self.outcome.for_policy(policy, self.outcome.turn_rewards)) or 0.0


def rewards_differ(group: Sequence[ScoredSample]) -> bool:
    """Return whether a group can teach anything: its common rewards, or those of some policy, are not all equal."""
    if len({sample.reward for sample in group}) > 1:
        return True
    policies = {policy for sample in group for policy in sample.outcome.policy_rewards}
    return any(len({sample.reward_for(policy) for sample in group}) > 1 for policy in policies)


class GroupSource(Protocol):
    """Where the training loop gets its groups: `RolloutScheduler`, or `OnlineGroupSource`.

    For each step the loop calls `next_batch` and trains. It calls `batch_ended` once the step's versions are stored,
    and `engines_reached` once they are being served. From those two a source knows which samples are fresh enough to
    train. `RolloutScheduler` may be asked for the next batch before either call.
    """

    @property
    def position(self) -> SamplerState:
        """The state that a checkpoint keeps, from which a resumed source goes on."""

    @property
    def running(self) -> int:
        """The number of episodes that are running now."""

    @property
    def activity(self) -> str:
        """A description, for people, of what `next_batch` is waiting for."""

    def needed_since(self) -> float:
        """Return when the oldest episode that is still to be trained began. Older ones may be deleted."""

    def take_metrics(self) -> Metrics:
        """Return the metrics of what has happened since the last call."""

    async def next_batch(self) -> list[list[ScoredSample]]:
        """Wait for the groups of one step."""

    async def engines_reached(self, version: Version) -> None:
        """Note that new episodes are now sampled with this version."""

    async def batch_ended(self, *versions: Version) -> None:
        """Note the versions that the trainers now hold. None means that the step moved no weight, and is repeated."""


@dataclass(frozen=True, kw_only=True)
class _PendingSample:
    sample: ScoredSample
    group: str | None
    task: str | None
    rewarded_at: float


class GroupBuilder:
    """A collection of samples that someone else has run, which it forms into groups.

    Samples whose episodes were opened with the same group name belong together. Those with no name are pooled. Online
    training takes a batch whenever enough are ready, and replay takes everything at once. `RolloutScheduler` needs no
    builder, because it starts each group's episodes itself.
    """

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._pending: dict[SampleRef, _PendingSample] = {}

    def add(self, sample: ScoredSample, *, group: str | None, task: str | None = None, rewarded_at: float = 0) -> None:
        """Add a sample. Give `task` to compare a sample with no group name only with others of its task."""
        self._pending[sample.ref] = _PendingSample(sample=sample, group=group, task=task, rewarded_at=rewarded_at)

    def remove(self, ref: SampleRef) -> None:
        """Take out a sample that is not to be trained after all."""
        del self._pending[ref]

    def count_ready(self, *, overdue_before: float) -> int:
        """Count the samples that `take_batch` could use now."""
        named, pooled = self._ready(overdue_before)
        return sum(len(group) for group in named) + len(pooled)

    def take_batch(self, batch_size: int, *, overdue_before: float) -> list[list[ScoredSample]] | None:
        """Take groups with at least `batch_size` samples in all, or return None if too few are ready.

        A named group is ready once it has `group_size` episodes, or when its last reward came before `overdue_before`.
        It is never split. The pooled samples fill the rest of the batch, as one group.
        """
        named, pooled = self._ready(overdue_before)
        batch = []
        missing = batch_size
        for group in named:
            if missing > 0:
                batch.append(group)
                missing -= len(group)
        if missing > len(pooled):
            return None
        if missing > 0:
            batch.append(pooled[: max(missing, MIN_GROUP_SIZE)])
        for group in batch:
            for sample in group:
                self.remove(sample.ref)
        return batch

    def take_all(self) -> list[list[ScoredSample]]:
        """Take every group, oldest first. Named groups stay whole, and pools are cut into groups of `group_size`."""
        groups = []
        for waiting in self._by_group():
            samples = [pending.sample for pending in waiting]
            size = len(samples) if waiting[0].group is not None else self._group_size
            groups += [samples[start : start + size] for start in range(0, len(samples), size)]
        self._pending.clear()
        return [group for group in groups if len(group) >= MIN_GROUP_SIZE]

    def _by_group(self) -> list[list[_PendingSample]]:
        """List each named group and each pool, in the order of their first samples."""
        by_group = defaultdict[tuple[str, str | None], list[_PendingSample]](list)
        for pending in list(self._pending.values()):  # A display asks from its own thread, hence the copy.
            key = ("task", pending.task) if pending.group is None else ("group", pending.group)
            by_group[key].append(pending)
        return list(by_group.values())

    def _ready(self, overdue_before: float) -> tuple[list[list[ScoredSample]], list[ScoredSample]]:
        """Return the named groups that are ready, and the pooled samples if there are enough to compare."""
        named = []
        unnamed = []
        alone = []  # The only sample of an overdue group can still be compared with the pool.
        for waiting in self._by_group():
            samples = [pending.sample for pending in waiting]
            is_full = len({sample.ref.episode for sample in samples}) >= self._group_size
            is_overdue = waiting[-1].rewarded_at < overdue_before
            if waiting[0].group is None:
                unnamed += samples
            elif is_overdue and len(samples) < MIN_GROUP_SIZE:
                alone += samples
            elif is_full or is_overdue:
                named.append(samples)
        pooled = unnamed + alone
        if len(pooled) < MIN_GROUP_SIZE:
            return named, []
        return named, pooled
