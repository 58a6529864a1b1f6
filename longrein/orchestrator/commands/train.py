"""`longrein train`: rollout and training at the same time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from msgspec.structs import replace

from longrein.engines.config import Engine, HostedEngine
from longrein.engines.pool import EngineLaunch
from longrein.gateway.episodes import EpisodeRegistry
from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.inputs.record import inputs_of, keep_inputs, warn_of_changes
from longrein.orchestrator.loop import Schedule, Trained, TrainLoop, write_result
from longrein.orchestrator.manifest import Claim
from longrein.orchestrator.monitoring.monitor import monitored
from longrein.orchestrator.policy_runtime import Fleets, Snapshots, Versions, start_fleets
from longrein.orchestrator.resolved_policy import ResolvedPolicy, naming
from longrein.orchestrator.resolved_run import LocalLauncher, ResolvedRun
from longrein.orchestrator.resume import ResumePoint, resume_point
from longrein.orchestrator.retention import retain
from longrein.orchestrator.state import Progress
from longrein.orchestrator.task_sets import held_out_sets, refuse_overlap, tasks_in
from longrein.rollout.averages import averages, averages_by_source, stage_seconds
from longrein.rollout.evaluation import HeldOutSet
from longrein.rollout.groups import GroupSource, rewards_differ
from longrein.rollout.online import OnlineGroupSource
from longrein.rollout.runner import EpisodeRunner
from longrein.rollout.scheduler import RolloutScheduler
from longrein.rollout.task_order import SamplerState, TaskOrder
from longrein.runtime.extras import require, require_torch
from longrein.runtime.processes import background_task
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.supervise import MarkHealthy, RestartPolicy, supervise
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics, combined
from longrein.telemetry.spans import span
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob
from longrein.types.errors import LongreinError, ProcessLost
from longrein.types.versions import Version
from longrein.weights.store import WeightStore

T = TypeVar("T")


class Launcher(Protocol):
    """Where a run's parts go: this machine, or a cluster."""

    async def launches(
        self, stack: AsyncExitStack, policy: ResolvedPolicy, engine: Engine, seed: int, key: str
    ) -> list[EngineLaunch]: ...

    def trainer(self, config: TrainerConfig, job: TrainJob) -> AbstractAsyncContextManager[Trainer]: ...

    async def start_rollout(
        self, stack: AsyncExitStack, fleets: Fleets
    ) -> tuple[EpisodeRunner | None, EpisodeRegistry]: ...


@dataclass(frozen=True)
class _TaskSets:
    training: list[Task]
    held_out: list[HeldOutSet]
    fingerprint: int
    """Of all that the held-out scores depend on."""


@dataclass(frozen=True)
class _Rollouts:
    config: RunConfig
    task_sets: _TaskSets
    stream: GroupSource
    trainers: dict[str | None, Trainer]
    fleets: Fleets
    snapshots: Snapshots
    progress: Progress
    moving: asyncio.Lock
    """Held while a trainer's weights are ahead of its last version."""
    published: asyncio.Queue[Versions] = field(default_factory=asyncio.Queue)
    last_update: Metrics = field(default_factory=dict)

    @property
    def position(self) -> SamplerState:
        return self.stream.position

    async def learn(self, step: int) -> Metrics:
        started, self.progress.activity = time.monotonic(), None
        with span("wait"):
            coming = self.stream.next_batch()
            batch = await (self.progress.unless_ordered(coming) if self.config.online else coming)
        waited, self.progress.activity = time.monotonic() - started, "training"
        groups = [tuple(each.ref for each in group) for group in batch]
        async with self.moving, self.fleets.making_room():
            with span("train"):
                reports = await self._each(lambda trainer: trainer.step(step, groups))
            metrics = combined({name: report.metrics for name, report in reports.items()})
            trained = time.monotonic()
            with span("publish"):
                versions = await self._each(lambda each: each.publish(step)) if metrics.get("train/updates") else {}
        await self.stream.batch_ended(*versions.values())
        if not versions:
            return metrics
        await self.fleets.want(versions, self.snapshots)  # They travel while the next step trains.
        self.published.put_nowait(versions)
        episodes = [scored for group in batch for scored in group]
        metrics |= averages("train", episodes) | averages_by_source("train", episodes)
        metrics |= stage_seconds(episodes) | self.last_update
        metrics |= self.stream.take_metrics() | combined(self.fleets.take_metrics(versions))
        return metrics | {
            "train/groups": len(batch),
            "train/groups_with_signal": sum(map(rewards_differ, batch)),
            "time/wait": waited,
            "time/publish": time.monotonic() - trained,
        }

    async def evaluate(self) -> Metrics:
        await self.fleets.reached(_versions(self.trainers))
        metrics = await self.progress.evaluate(self.task_sets.held_out)
        return metrics | {"eval/fingerprint": self.task_sets.fingerprint}

    async def follow_engines(self) -> None:
        """Lets more episodes begin as each step's versions reach the engines. Runs until it is cancelled."""
        while True:
            versions = await self.published.get()
            first, started = next(iter(versions.values())), time.monotonic()
            with span("update", **{"longrein.step": first.step, "longrein.policy.version": first.number}):
                await self.fleets.reached(versions)
            self.last_update["time/update"] = time.monotonic() - started
            await self.stream.engines_reached(first)

    async def _each(self, ask: Callable[[Trainer], Awaitable[T]]) -> dict[str | None, T]:
        return dict(zip(self.trainers, await asyncio.gather(*map(ask, self.trainers.values())), strict=True))


def _versions(trainers: dict[str | None, Trainer]) -> Versions:
    return {name: trainer.version for name, trainer in trainers.items()}


def tasks_to_train(config: RunConfig) -> tuple[list[Task], list[HeldOutSet]]:
    """With the held-out ones."""
    if config.tasks is None and config.online is None:
        raise LongreinError(
            'Training needs tasks. Add a [tasks] table, with source = "your-tasks.jsonl", or an [online] table to '
            "learn from agents that run elsewhere."
        )
    if not (trained := {name: policy for name, policy in config.each_policy.items() if not policy.frozen}):
        raise LongreinError("Every policy is frozen, so there is nothing to train. `longrein eval` scores them.")
    for name, policy in trained.items():
        with naming(name):
            if isinstance(policy.engine, HostedEngine):
                uses = "Set frozen = true." if name else "It is for `longrein eval`."
                raise LongreinError(f'An engine of kind "litellm" gives no tokens to train on. {uses}')
            if policy.adapter:
                raise LongreinError(
                    "An adapter is only served, so set frozen = true. To train on, merge it into `model`."
                )
    if config.eval and not config.eval.each_set:
        raise LongreinError("[eval] needs its own [eval.tasks] in training. `part` splits one source in two.")
    tasks = config.tasks.chosen() if config.tasks else []
    held_out = held_out_sets(config)
    if config.eval and not config.eval.allow_overlap:
        refuse_overlap(tasks, tasks_in(held_out))
    return tasks, held_out


async def train(config: RunConfig, progress: Progress) -> Trained:
    require_torch("Training")
    (tasks, held_out), run = tasks_to_train(config), RunFolder(config.run_dir)
    async with AsyncExitStack() as stack:
        plan = await ResolvedRun.check(stack, config, tasks + tasks_in(held_out), training=True)
        inputs = await asyncio.to_thread(inputs_of, config, tasks, tasks_in(held_out))
        stack.enter_context(run.locked())
        claim = plan.claim(run, "train")
        start = await resume_point(run, config.steps, progress)
        warn_of_changes(run, inputs)
        claim.when_confirmed(partial(keep_inputs, run, inputs))
        await stack.enter_async_context(monitored(run, config, progress))
        if start.has_work:
            await _start_and_loop(plan, claim, start, _TaskSets(tasks, held_out, inputs.fingerprint), progress)
        else:
            await start.commit(claim)
        trained = [name for name, policy in plan.policies.items() if name and policy.trainer]
        return await write_result(run, progress, trained)


async def _start_and_loop(
    plan: ResolvedRun, claim: Claim, start: ResumePoint, task_sets: _TaskSets, progress: Progress
) -> None:
    config, run = plan.config, start.run
    progress.activity = "loading the model"
    async with AsyncExitStack() as stack:
        site = await _site_of(stack, plan, run)
        # Versions are counted on at each resume, so the engines do not repeat their random draws.
        seed = config.seed + 7919 * sum(len(WeightStore.of(own).numbers()) for own in run.policies().values())
        fleets = await start_fleets(
            stack, plan.policies.values(), run, site.launches, seed, config.rollout.max_staleness
        )

        async def train_from_checkpoint(mark_healthy: MarkHealthy) -> None:
            try:
                await _loop(site, fleets, plan, claim, start, task_sets, progress)
            finally:
                if progress.saved_step != start.state.step:
                    mark_healthy()

        async def go_back(cause: LongreinError) -> None:
            nonlocal start
            log.warning(f"The run goes back to step {Checkpoints(run.checkpoints).latest()[0].step}. {cause}")
            start = await resume_point(run, config.steps, progress)

        # Only a cluster can replace a lost rank.
        policy = RestartPolicy(restart_on=(ProcessLost,) if config.cluster else (), must_start_once=False)
        await supervise(train_from_checkpoint, policy, on_restart=go_back)


async def _site_of(stack: AsyncExitStack, plan: ResolvedRun, run: RunFolder) -> Launcher:
    if plan.config.cluster is None:
        return LocalLauncher(plan, run)
    require("ray", "ray", "A [cluster]")
    from longrein.orchestrator.launchers.ray.launcher import RayLauncher

    return await RayLauncher.join(stack, plan, run, plan.config.cluster)


async def _start_trainers(
    stack: AsyncExitStack, site: Launcher, plan: ResolvedRun, state: Checkpoint, saved: str | None
) -> dict[str | None, Trainer]:
    config, trainers = plan.config, {}
    colocated = any(policy.config.engine.colocate for policy in plan.policies.values())
    for name, policy in plan.policies.items():
        if policy.trainer:
            job = TrainJob(
                run_dir=str(config.run_dir),
                model=str(policy.files.folder),
                steps=config.steps,
                seed=config.seed,
                teacher=policy.teacher,
            )
            own = saved and str(Path(saved, name or ""))
            job = replace(job, checkpoint=own, version=state.version_of(name), colocated=colocated, policy=name)
            trainers[name] = await stack.enter_async_context(site.trainer(policy.trainer, job))
    return trainers


async def _loop(
    site: Launcher,
    fleets: Fleets,
    plan: ResolvedRun,
    claim: Claim,
    start: ResumePoint,
    task_sets: _TaskSets,
    progress: Progress,
) -> None:
    config, run, state, moving = plan.config, start.run, start.state, asyncio.Lock()
    async with AsyncExitStack() as stack:
        trainers = await _start_trainers(stack, site, plan, state, start.saved)

        async def snapshot(trainer: Trainer) -> Version:
            async with moving:
                return await trainer.snapshot()

        snapshots: Snapshots = {name: partial(snapshot, trainer) for name, trainer in trainers.items()}
        await fleets.ready(_versions(trainers), snapshots)
        await start.commit(claim)
        progress.runner, episodes = await site.start_rollout(stack, fleets)
        episodes.add_end_listener(progress.episode_ended)
        stream: GroupSource
        if config.online:
            stores = [fleets.supplies[name].context.store for name in trainers]
            stream = OnlineGroupSource(episodes, stores, config.rollout, config.online, state.position)
            work = episodes.expire(config.online.expire_after)
            progress.on_gateway(str(run.gateway_url()))
        else:
            assert progress.runner is not None
            order = TaskOrder(task_sets.training, config.sampler, config.seed, state.position)
            discards = config.dynamic_sampling
            stream = RolloutScheduler(
                progress.runner, order, step=state.step, last_step=config.steps, discards=discards
            )
            work = stream.produce()
        progress.stream = stream
        await stream.batch_ended(*_versions(trainers).values())
        course = _Rollouts(config, task_sets, stream, trainers, fleets, snapshots, progress, moving)
        for each in (
            work,
            course.follow_engines(),
            retain(episodes, run.logs, config.gateway.keep_gb, stream.needed_since),
        ):
            await stack.enter_async_context(background_task(each))
        every = config.eval.every if config.eval else None
        schedule = Schedule(config.steps, config.trainer, config.callbacks, bool(task_sets.held_out), every)
        await TrainLoop(schedule, run, course, trainers, progress).run_from(state)
        await fleets.reached(_versions(trainers))
