"""`longrein train`: rollout and training at the same time."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from longrein.core.errors import LongreinError, require_torch
from longrein.core.processes import alongside, torch_environment
from longrein.core.run_folder import RunFolder
from longrein.engines.kinds import HostedEngine
from longrein.engines.remote import RemoteHost
from longrein.rollout.evaluation import averages
from longrein.rollout.online import OnlineStream
from longrein.rollout.order import TaskOrder
from longrein.rollout.stream import GroupStream, Stream
from longrein.runs.checkpoints import Checkpoint, Checkpoints
from longrein.runs.claim import claim, keep_config
from longrein.runs.config import RunConfig
from longrein.runs.parts import start_engine
from longrein.runs.plan import Plan, refuse_overlap
from longrein.runs.progress import Progress
from longrein.runs.retention import retain
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import MetricsFile
from longrein.trainer.client import Trainer, start_trainer
from longrein.weights.folders import write_model
from longrein.weights.store import WeightStore


@dataclass(frozen=True)
class Trained:
    run_dir: Path
    model: Path
    steps: int
    before: float | None
    """The held-out reward at step 0, if there are held-out tasks."""
    after: float | None


@dataclass(frozen=True)
class _Loop:
    config: RunConfig
    run: RunFolder
    held_out: list[Task]
    stream: Stream
    trainer: Trainer
    host: RemoteHost
    progress: Progress

    async def run_from(self, state: Checkpoint) -> None:
        if not _reported(self.run, state.step):
            await self._report(state)
        self.progress.reached(state.step)
        while state.step < self.config.steps:
            state = await self._step()
            if state.step % self.config.trainer.checkpoint_every == 0 or state.step == self.config.steps:
                await self._save(state)
            self.progress.reached(state.step)
            await self._report(state)

    async def _step(self) -> Checkpoint:
        store, started = WeightStore(self.run.weights), time.monotonic()
        self.progress.activity = None
        batch = await self.stream.next_batch()
        waited = time.monotonic() - started
        self.progress.activity = "training"
        version, metrics = await self.trainer.step([tuple(scored.member for scored in group) for group in batch])
        self.progress.activity = "updating the engine"
        pause = await self.host.update(store, version.number)
        await self.stream.engines_reached(version)
        metrics |= averages("train", [scored for group in batch for scored in group]) | self.stream.take_metrics()
        metrics |= {
            "train/groups_with_signal": sum(len({scored.reward for scored in group}) > 1 for group in batch),
            "weights/version": version.number,
            "weights/delta_bytes": store.delta(version.number).stat().st_size,
            "weights/pause_seconds": pause,
            "time/wait": waited,
            "time/step": time.monotonic() - started,
        }
        return Checkpoint(version.step, version.number, self.stream.position, metrics)

    async def _save(self, state: Checkpoint) -> None:
        self.progress.activity = "saving a checkpoint"
        await Checkpoints(self.run.checkpoints).save(state, self.trainer, self.config.trainer.keep_checkpoints)
        self.progress.saved_step = state.step

    async def _report(self, state: Checkpoint) -> None:
        """Evaluates if that is due, while the weights stand still, and writes the step's line."""
        metrics, held_out = state.metrics, self.config.eval
        if (
            held_out
            and self.held_out
            and (state.step in (0, self.config.steps) or (held_out.every and state.step % held_out.every == 0))
        ):
            metrics = metrics | await self.progress.evaluate(self.held_out, held_out)
        if metrics:
            line = MetricsFile(self.run.metrics).append(state.step, metrics)
            self.progress.latest |= line
            self.progress.on_line(line)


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
        plan = await Plan.check(stack, config, tasks + held_out, weights=True)
        stack.enter_context(run.locked())
        claim(run, "train", config.model, plan.files, plan.model, config.history)
        state, saved = Checkpoints(run.checkpoints).latest()
        if state.step > config.steps:
            raise LongreinError(f"{run.path} has taken {state.step} steps already. Set steps to that or more.")
        keep_config(run, config)
        MetricsFile(run.metrics).roll_back(state.step)
        progress.step, progress.steps, progress.saved_step = state.step, config.steps, state.step
        if state.step == config.steps and _reported(run, state.step):
            log.info(f"This run has taken its {config.steps} steps. Raise `steps` to go on.")
        else:
            await _start_and_loop(plan, run, tasks, held_out, state, saved, progress)
        progress.activity = "writing the model"
        state, _ = Checkpoints(run.checkpoints).latest()
        await asyncio.to_thread(write_model, WeightStore(run.weights), state.version, run.tokenizer, run.model)
    scores = {line["step"]: line.get("eval/reward") for line in MetricsFile(run.metrics).read()}
    return Trained(run.path, run.model, state.step, scores.get(0), scores.get(state.step))


async def _start_and_loop(
    plan: Plan,
    run: RunFolder,
    tasks: list[Task],
    held_out: list[Task],
    state: Checkpoint,
    saved: Path | None,
    progress: Progress,
) -> None:
    config, store = plan.config, WeightStore(run.weights)
    if store.numbers():
        log.info(f"Resuming from step {state.step}.")
    progress.activity = "loading the model"
    env = torch_environment(config.trainer.ranks + (config.engine.url is None))
    async with AsyncExitStack() as stack:
        # Versions are counted on at each resume, so the engine does not repeat its random draws.
        seed = (config.seed + 7919 * len(store.numbers())) % 2**32
        host = await start_engine(stack, config.engine, plan.files, run, seed, env)
        trainer = await stack.enter_async_context(
            start_trainer(config.trainer, run, plan.files.folder, checkpoint=saved, version=state.version, env=env)
        )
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
            stream = GroupStream(progress.runner, order, step=state.step, last_step=config.steps)
            work = stream.produce()
        progress.stream = stream
        await stream.engines_reached(version)
        await stack.enter_async_context(alongside(work))
        await stack.enter_async_context(
            alongside(retain(gateway.episodes, run.logs, config.gateway.keep_gb, stream.needed_since))
        )
        await _Loop(config, run, held_out, stream, trainer, host, progress).run_from(state)


def _reported(run: RunFolder, step: int) -> bool:
    return any(line["step"] == step for line in MetricsFile(run.metrics).read())
