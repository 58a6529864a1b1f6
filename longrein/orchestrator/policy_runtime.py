"""A run's policies while it is live: each with its engines, its trainer and the weight sync between the two."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from longrein.engines.pool import EnginePool
from longrein.engines.weight_sync.base import WeightReceiver
from longrein.orchestrator.trainer_link import RunningTrainerLink
from longrein.runtime.run_folder import PolicyFolder
from longrein.telemetry.metrics import Metrics, combined
from longrein.telemetry.spans import span
from longrein.trainer.client import Trainer
from longrein.trainer.protocol import StepReport
from longrein.types.turns import PolicyId
from longrein.types.versions import Version

Versions = Mapping[PolicyId, Version]
VersionsListener = Callable[[Versions], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class PolicyRuntime:
    """The live parts of one policy. Each is None where the policy has no such part."""

    folder: PolicyFolder
    pool: EnginePool | None = None
    """The engines that sample it. A hosted model has none, and nor does a policy in SFT or replay."""
    trainer: Trainer | None = None
    """The ranks that train it. A frozen policy has none."""
    receiver: WeightReceiver | None = None
    """The engines' half of its weight sync. A policy that is served as it was given has none."""
    started_pool: EnginePool | None = None
    """The pool that owns the engine processes. Of policies that share engines, only the first has it."""
    given_adapter: Version | None = None
    """The only version of a frozen policy that is served with an adapter."""

    @property
    def id(self) -> PolicyId:
        """The policy's id."""
        return self.folder.id


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What the trainers did with one batch. The loop decides by `reports`, and only logs `metrics`."""

    reports: Mapping[PolicyId, StepReport]
    publication: asyncio.Task[Versions] | None = None
    """The step's versions, once they are stored and on their way. None if no weight moved, or no engine waits."""
    metrics: Metrics = field(default_factory=dict)

    @property
    def updated(self) -> bool:
        """True if any policy's weights have moved."""
        return any(report.updates for report in self.reports.values())

    @property
    def skipped_updates(self) -> int:
        """The number of updates that were dropped, as their gradient was not finite."""
        return sum(report.skipped_updates for report in self.reports.values())


class PolicyRuntimes:
    """All the policies of a run, which are trained, published and saved together."""

    def __init__(self, policies: Sequence[PolicyRuntime]) -> None:
        self._policies = {policy.id: policy for policy in policies}
        self.trainers = {policy.id: policy.trainer for policy in policies if policy.trainer is not None}
        self._has_engines = any(policy.pool is not None for policy in policies)
        pools = [policy.started_pool for policy in policies if policy.started_pool is not None]
        self._gpu_turns = [pool.turns for pool in pools if pool.config.colocate]
        self._trainers_busy = asyncio.Lock()
        """Held during a step, when a trainer's weights are ahead of its last version, and during a snapshot."""
        self._publications: asyncio.TaskGroup | None = None
        self._publication: asyncio.Task[Versions] | None = None
        """The last step's publication. Each ends before the next begins."""
        self._links = {
            policy_id: RunningTrainerLink(trainer, self._between_steps) for policy_id, trainer in self.trainers.items()
        }

    def __iter__(self) -> Iterator[PolicyRuntime]:
        return iter(self._policies.values())

    def __getitem__(self, policy_id: PolicyId) -> PolicyRuntime:
        return self._policies[policy_id]

    def with_trainers(self, trainers: Mapping[PolicyId, Trainer]) -> "PolicyRuntimes":
        """Return the same policies, on the same engines, with these trainers."""
        return PolicyRuntimes([replace(policy, trainer=trainers.get(policy.id)) for policy in self])

    @property
    def versions(self) -> Versions:
        """The version that each trainer last published or loaded."""
        return {policy_id: trainer.version for policy_id, trainer in self.trainers.items()}

    def end_links(self) -> None:
        """Make the engines stop waiting for these trainers, which are about to end."""
        for link in self._links.values():
            link.end()

    async def sleep_engines(self) -> None:
        """Wait until the colocated engines have started, and have given up their GPUs' memory."""
        await asyncio.gather(*(turns.sleep() for turns in self._gpu_turns))

    async def wake_engines(self) -> None:
        """Move the trainers' state to the host if any engines are colocated, and then wake those."""
        if self._gpu_turns:
            await asyncio.gather(*(trainer.offload() for trainer in self.trainers.values()))
            await asyncio.gather(*(turns.wake() for turns in self._gpu_turns))

    async def load_engines(self) -> None:
        """Send the engines their first weights, and wait until every engine serves them."""
        adapters = {policy.id: policy.given_adapter for policy in self if policy.given_adapter is not None}
        await self.sync_weights(self.versions)
        await self.wait_for_engines({**adapters, **self.versions}, everyone=True)

    @asynccontextmanager
    async def publishing(self) -> AsyncIterator[None]:
        """Allow `train` for the length of the block, which fails as soon as a step's publication does."""
        async with asyncio.TaskGroup() as self._publications:
            yield

    async def train(self, step: int, batch: Sequence[Any], on_published: VersionsListener) -> StepResult:
        """Have every trainer take a step on the batch, and begin to publish the new weights if engines wait for them.

        As soon as the versions are stored, `on_published` gets them, and then the engines do.
        """
        assert self._publications is not None, "Steps are taken inside `publishing`."
        held_seconds = await self._wait_for_broadcasts()
        async with self._trainers_turn() as turn_metrics, self._ending_links_on_failure():
            with span("train"):
                reports = await asyncio.gather(*(trainer.step(step, batch) for trainer in self.trainers.values()))
            by_policy = dict(zip(self.trainers, reports, strict=True))
            metrics = combined({self[policy_id].folder: report.metrics for policy_id, report in by_policy.items()})
            if held_seconds:
                metrics["time/publish"] = metrics.get("time/publish", 0) + held_seconds
            result = StepResult(reports=by_policy)
            if result.updated and self._has_engines:
                await self.published()
                stored = asyncio.gather(*(trainer.publish(step) for trainer in self.trainers.values()))
                self._publication = self._publications.create_task(self._deliver(stored, on_published))
                result = replace(result, publication=self._publication)
        return replace(result, metrics=metrics | turn_metrics)

    async def published(self) -> Versions:
        """Wait until the versions that `train` has begun are stored, and return each trainer's newest."""
        if self._publication is not None:
            await asyncio.wait([self._publication])  # If it fails, `publishing` reports that.
        return self.versions

    async def publish(self, step: int) -> Versions:
        """Have each trainer store its weights as the version of this step, unless it has done so."""
        await self.published()
        behind = [trainer for trainer in self.trainers.values() if trainer.version.step < step]
        await asyncio.gather(*(trainer.publish(step) for trainer in behind))
        return self.versions

    async def sync_weights(self, versions: Versions) -> None:
        """Start bringing the engines to these versions. The weights travel while the next step trains."""
        for policy_id, version in versions.items():
            pool = self[policy_id].pool
            if pool is not None:
                link = self._links[policy_id]
                await pool.update_to(version, link.take_snapshot, link)

    async def wait_until_stored(self) -> None:
        """Wait until the store has the files of the versions published so far. On a cluster, engines get them first."""
        await asyncio.gather(*(trainer.wait_until_stored() for trainer in self.trainers.values()))

    async def wait_for_engines(self, versions: Versions, *, everyone: bool = False) -> None:
        """Wait until no engine serves weights older than these. With `everyone`, every engine must also be up."""
        for policy_id, version in versions.items():
            pool = self[policy_id].pool
            if pool is not None:
                await pool.wait_for(version, everyone=everyone)

    def take_engine_metrics(self, published: Versions) -> Metrics:
        """Return the engines' figures since the last call, and those of the versions that were just published."""
        by_policy: dict[PolicyFolder, Metrics] = {}
        for policy in self:
            metrics = policy.started_pool.take_metrics() if policy.started_pool is not None else {}
            if policy.id in published and policy.receiver is not None:
                metrics |= policy.receiver.take_metrics(published[policy.id])
            by_policy[policy.folder] = metrics
        return combined(by_policy)

    async def _deliver(self, stored: Awaitable[object], on_published: VersionsListener) -> Versions:
        with span("publish"):
            await stored
        versions = self.versions
        await on_published(versions)  # Or an online run would drop as stale what the engines sample with them.
        await self.sync_weights(versions)
        return versions

    @asynccontextmanager
    async def _trainers_turn(self) -> AsyncIterator[Metrics]:
        """Give the trainers their GPUs for the length of the block, after which the metrics say what that cost.

        If the block fails, colocated engines stay asleep: either the run ends, or new trainers are about to start.
        """
        metrics: Metrics = {}
        async with self._trainers_busy:
            if not self._gpu_turns:
                yield metrics
                return
            started = time.monotonic()
            await self.sleep_engines()
            await asyncio.gather(*(trainer.onload() for trainer in self.trainers.values()))
            onload_seconds = time.monotonic() - started
            yield metrics
            ended = time.monotonic()
            await self.wake_engines()
            metrics["time/handover"] = onload_seconds + time.monotonic() - ended

    @asynccontextmanager
    async def _between_steps(self) -> AsyncIterator[None]:
        """Hold the trainers at their newest versions for the length of the block."""
        async with self._trainers_turn():
            await self.published()
            yield

    @asynccontextmanager
    async def _ending_links_on_failure(self) -> AsyncIterator[None]:
        """Let no engine be sent the weights of a step that was given up, as they are no version's."""
        try:
            yield
        except BaseException:
            self.end_links()
            raise

    async def _wait_for_broadcasts(self) -> float:
        """Let the engines that get their weights between steps get the last step's. Returns the seconds waited."""
        held = [policy.id for policy in self if policy.receiver is not None and policy.receiver.holds_trainer]
        if not held:
            return 0.0
        started = time.monotonic()
        versions = await self.published()
        await self.wait_for_engines({policy_id: versions[policy_id] for policy_id in held})
        return time.monotonic() - started
