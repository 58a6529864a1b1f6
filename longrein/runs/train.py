"""`longrein train`: rollout and training at the same time."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

from msgspec.structs import replace

from longrein.core.errors import LongreinError, require_torch
from longrein.core.processes import alongside, torch_environment
from longrein.core.run_folder import RunFolder
from longrein.engines.kinds import HostedEngine
from longrein.engines.remote import RemoteHost
from longrein.rollout.evaluation import averages
from longrein.rollout.online import OnlineStream
from longrein.rollout.order import Position, TaskOrder
from longrein.rollout.stream import GroupStream, Stream
from longrein.runs.checkpoints import Checkpoint
from longrein.runs.claim import claim, keep_config
from longrein.runs.config import RunConfig
from longrein.runs.loop import Loop, Schedule, Trained, has_work, resume_point, write_result
from longrein.runs.parts import start_engine, teacher_of
from longrein.runs.plan import Plan, refuse_overlap
from longrein.runs.progress import Progress
from longrein.runs.retention import retain
from longrein.tasks.task import Task
from longrein.telemetry.metrics import Metrics
from longrein.trainer.client import Trainer, start_trainer
from longrein.trainer.protocol import Job, Step
from longrein.weights.store import WeightStore


@dataclass(frozen=True)
class _Rollouts:
    config: RunConfig
    store: WeightStore
    held_out: list[Task]
    stream: Stream
    trainer: Trainer
    host: RemoteHost
    progress: Progress

    @property
    def position(self) -> Position:
        return self.stream.position

    async def learn(self, step: int) -> Metrics:
        started, self.progress.activity = time.monotonic(), None
        batch = await self.stream.next_batch()
        waited, self.progress.activity = time.monotonic() - started, "training"
        metrics = await self.trainer.learn(Step(step, [tuple(scored.member for scored in group) for group in batch]))
        if not metrics.get("train/updates"):
            await self.stream.batch_skipped()
            return metrics
        trained = time.monotonic()
        version = await self.trainer.publish(step)
        published, self.progress.activity = time.monotonic(), "updating the engine"
        pause = await self.host.update(self.store, version.number)
        await self.stream.engines_reached(version)
        metrics |= averages("train", [scored for group in batch for scored in group]) | self.stream.take_metrics()
        return metrics | {
            "train/groups_with_signal": sum(len({scored.reward for scored in group}) > 1 for group in batch),
            "weights/version": version.number,
            "weights/delta_bytes": self.store.delta(version.number).stat().st_size,
            "weights/pause_seconds": pause,
            "time/wait": waited,
            "time/publish": published - trained,
        }

    async def evaluate(self) -> Metrics:
        assert self.config.eval is not None
        return await self.progress.evaluate(self.held_out, self.config.eval)


async def train(config: RunConfig, progress: Progress) -> Trained:
    require_torch("Training")
    if config.tasks is None and config.online is None:
        raise LongreinError(
            'Training needs tasks. Add a [tasks] table, with source = "your-tasks.jsonl", or an [online] table to '
            "learn from agents that run elsewhere."
        )
    if isinstance(config.engine, HostedEngine):
        raise LongreinError('An engine of kind "litellm" gives no tokens to train on. It is for `longrein eval`.')
    if config.eval and config.eval.tasks is None:
        raise LongreinError("[eval] needs its own [eval.tasks] in training. `part` splits one source in two.")
    tasks = config.tasks.chosen() if config.tasks else []
    held_out = config.eval.tasks.chosen() if config.eval and config.eval.tasks else []
    if config.eval and not config.eval.allow_overlap:
        refuse_overlap(tasks, held_out)
    run = RunFolder(config.run_dir)
    async with AsyncExitStack() as stack:
        plan = await Plan.check(stack, config, tasks + held_out, weights=True, training=True)
        teacher = await asyncio.to_thread(teacher_of, config.trainer, plan.files)
        stack.enter_context(run.locked())
        claim(run, "train", config.model, plan.files, plan.model, config.history)
        keep_config(run, config)
        state, saved = resume_point(run, config.steps, progress)
        if has_work(run, state, config.steps):
            job = Job(str(run.path), str(plan.files.folder), "episodes", config.steps, config.seed, teacher)
            job = replace(job, checkpoint=saved, version=state.version)
            await _start_and_loop(plan, run, tasks, held_out, state, job, progress)
        return await write_result(run, progress)


async def _start_and_loop(
    plan: Plan, run: RunFolder, tasks: list[Task], held_out: list[Task], state: Checkpoint, job: Job, progress: Progress
) -> None:
    config, store, lora = plan.config, WeightStore(run.weights), plan.config.trainer.lora
    progress.activity = "loading the model"
    env = torch_environment(config.trainer.ranks + (config.engine.url is None))
    async with AsyncExitStack() as stack:
        # Versions are counted on at each resume, so the engine does not repeat its random draws.
        seed = (config.seed + 7919 * len(store.numbers())) % 2**32
        settings = config.engine.for_adapters(lora.rank, lora.modules) if lora else config.engine
        host = await start_engine(stack, settings, plan.files, run, seed, env)
        trainer = await stack.enter_async_context(start_trainer(config.trainer, job, env))
        version, engine = await trainer.ready(), await host.engine()
        await host.update(store, version.number)
        progress.runner, gateway = await plan.start_rollout(stack, run, engine)
        stream: Stream
        if config.online:
            stream = OnlineStream(gateway.episodes, store, config.rollout, config.online)
            work = gateway.episodes.expire(config.online.expire_after)
            progress.on_gateway(gateway.url)
        else:
            assert progress.runner is not None
            order = TaskOrder(tasks, config.sampler, config.seed, state.position)
            discards = config.trainer.dynamic_sampling
            stream = GroupStream(progress.runner, order, step=state.step, last_step=config.steps, discards=discards)
            work = stream.produce()
        progress.stream = stream
        await stream.engines_reached(version)
        await stack.enter_async_context(alongside(work))
        await stack.enter_async_context(
            alongside(retain(gateway.episodes, run.logs, config.gateway.keep_gb, stream.needed_since))
        )
        every = config.eval.every if config.eval else None
        schedule = Schedule(config.steps, config.trainer, config.callbacks, bool(held_out), every)
        course = _Rollouts(config, store, held_out, stream, trainer, host, progress)
        await Loop(schedule, run, course, trainer, progress).run_from(state)
