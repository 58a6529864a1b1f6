"""The loop that every kind of training shares: step, save, evaluate, report."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from longrein.orchestrator.callbacks import Callback, Training, tell
from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints
from longrein.orchestrator.recovery import write_weights
from longrein.orchestrator.state import Ordered, Progress
from longrein.rollout.task_order import SamplerState
from longrein.runtime.run_folder import RunFolder
from longrein.runtime.stopping import finish_saves
from longrein.telemetry.logs import log, warn_once
from longrein.telemetry.metrics import Metrics, MetricsFile, best_step, comparable, policy_key
from longrein.telemetry.spans import span
from longrein.trainer.client import Trainer
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError
from longrein.weights.store import WeightStore

MAX_SKIPPED = 5
"""Batches in a row with no finite gradient, after which a run stops."""
_RATES = {
    "throughput/episodes": ("train/episodes", "time/step"),
    "throughput/sampled_tokens": ("train/sampled_tokens", "time/step"),
    "throughput/trained_tokens": ("train/computed_tokens", "time/train"),
}


class TrainSource(Protocol):
    """What a loop trains on."""

    @property
    def position(self) -> SamplerState: ...

    async def learn(self, step: int) -> Metrics:
        """Trains on the next batch. With no `train/updates`, the same step is asked for again."""

    async def evaluate(self) -> Metrics: ...


@dataclass(frozen=True)
class Trained:
    run_dir: Path
    model: Path
    """With LoRA, the adapter."""
    steps: int
    before: float | None
    """The held-out score at step 0, if that evaluation had the same tasks, code and settings as the last."""
    after: float | None
    score: str = "reward"
    policies: dict[str, "Trained"] = field(default_factory=dict)
    """Those of the `[policies]` that were trained. `model` is then the folder that holds them."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    trainer: BackendConfig
    callbacks: Sequence[Callback]
    evaluates: bool
    evaluate_every: int | None


class TrainLoop:
    def __init__(
        self,
        schedule: Schedule,
        run: RunFolder,
        course: TrainSource,
        trainers: Mapping[str | None, Trainer],
        progress: Progress,
    ) -> None:
        """`trainers` are by policy."""
        self._schedule, self._run, self._course, self._trainers = schedule, run, course, trainers
        self._stuck = Counter[str]()
        self._progress, self._lines = progress, MetricsFile(run.metrics)
        self._saving: asyncio.Task[None] | None = None
        """Completes the last checkpoint that was begun."""
        self._save_tasks: set[asyncio.Task[None]] = set()

    async def run_from(self, state: Checkpoint) -> None:
        self._saved_step = state.step
        self._training = training = Training(
            self._run.path,
            self._schedule.steps,
            state.step,
            self._lines.read(),
            dict(state.metrics),
            self._progress.wanted,
        )
        async with asyncio.TaskGroup() as self._background:
            try:
                await self._take_steps(training)
                self._progress.activity = "saving a checkpoint"
                if self._saving is not None:
                    await asyncio.shield(self._saving)
            except BaseException:
                await self._finish_saving()
                raise
        await self._tell("on_end")

    async def _finish_saving(self) -> None:
        """Whatever ends the run, a checkpoint that was begun is completed if the trainer can still write it."""
        if self._save_tasks and not self._progress.stop_at_once.is_set():
            self._progress.activity = "finishing a checkpoint"
            ranks_lost = [lost for trainer in self._trainers.values() for lost in trainer.ranks_lost()]
            await finish_saves(self._save_tasks, unless=[self._progress.stop_at_once.wait(), *ranks_lost])

    async def _take_steps(self, training: Training) -> None:
        if not any(line["step"] == training.step for line in training.history):
            await self._conclude_step()
        await self._tell("on_start")
        first: Metrics = {"time/start": time.monotonic() - self._progress.step_began}
        self._progress.reached(training.step)
        while training.step < training.steps and await self._may_go_on():
            try:
                with span("step", **{"longrein.step": training.step + 1}):
                    training.metrics = await self._learn(training.step + 1) | first
            except Ordered:
                await self._save_if_asked()
                continue
            first = {}
            training.step += 1
            self._progress.reached(training.step)
            await self._tell("on_step")
            await self._conclude_step()
        await self._save()  # An earlier checkpoint's callback may have asked to stop while this step concluded.

    async def _may_go_on(self) -> bool:
        """Waits out a pause. Rollout then stops by itself, at the staleness bound."""
        progress, wanted = self._progress, self._training.wanted
        with span("paused") if progress.pausing else nullcontext():
            while progress.pausing and "stop" not in wanted:
                progress.ordered.clear()
                await self._save_if_asked()
                progress.paused, progress.activity = True, "paused"
                await progress.ordered.wait()
        progress.paused = False
        return "stop" not in wanted

    async def _save_if_asked(self) -> None:
        if "save" in self._training.wanted:
            self._training.wanted.remove("save")
            await self._save()

    async def _learn(self, step: int) -> Metrics:
        started, skipped = time.monotonic(), 0
        for _ in range(MAX_SKIPPED):
            self._progress.activity = "training"
            metrics = await self._course.learn(step)
            skipped += int(metrics.get("train/skipped_updates", 0))
            cause, fix = _why_skipped(metrics, None)
            if metrics.get("train/skipped_updates") or not metrics.get("train/updates"):
                log.warning(f"An update of step {step} is skipped, as {cause}.")
            if metrics.get("train/updates"):
                self._check_each_moves(metrics)
                metrics |= {"train/skipped_updates": skipped, "time/step": time.monotonic() - started}
                return metrics | {key: metrics[n] / metrics[s] for key, (n, s) in _RATES.items() if n in metrics}
        raise LongreinError(
            f"Step {step} was tried on {MAX_SKIPPED} batches, and {cause}. {fix}, and run the same command to go on "
            "from the last checkpoint."
        )

    def _check_each_moves(self, metrics: Metrics) -> None:
        """A step counts if any policy is updated, so one could otherwise stand still unseen."""
        for policy in filter(None, self._trainers):
            if metrics.get(policy_key(policy, "train/updates")):
                del self._stuck[policy]
                continue
            cause, fix = _why_skipped(metrics, policy)
            warn_once(f"The policy {policy} is not updated in some steps, as {cause}.")
            self._stuck[policy] += policy_key(policy, "train/updates") in metrics
            if self._stuck[policy] == MAX_SKIPPED:
                raise LongreinError(
                    f"The policy {policy} has missed {MAX_SKIPPED} steps, as {cause}. {fix}, and run the same command "
                    "to go on from the last checkpoint."
                )

    async def _conclude_step(self) -> None:
        training, schedule = self._training, self._schedule
        last = training.step == schedule.steps or "stop" in training.wanted
        if last or "save" in training.wanted or training.step % schedule.trainer.checkpoint_every == 0:
            await self._save()  # First, so that it is written while the evaluation runs.
        due = last or training.step == 0 or training.step % (schedule.evaluate_every or training.step + 1) == 0
        if "evaluate" in training.wanted and not schedule.evaluates:
            raise LongreinError("A callback asks for an evaluation, and the config has no [eval] table.")
        if schedule.evaluates and (due or "evaluate" in training.wanted):
            self._progress.activity = "evaluating"
            with span("evaluation", **{"longrein.step": training.step}):
                training.metrics |= await self._course.evaluate()
            await self._tell("on_evaluation")
            best = best_step([*training.history, {"step": training.step, **training.metrics}])
            if best == training.step or training.wanted & {"save", "stop"}:
                await self._save()
        training.wanted &= {"stop"}
        if training.metrics:
            training.history.append(line := self._progress.write_line(self._lines, training.step, training.metrics))
            self._progress.on_line(line)

    async def _save(self) -> None:
        """Begin a checkpoint of this step. It is completed in the background."""
        if self._training.step == self._saved_step:
            return
        self._saved_step = self._training.step
        self._progress.activity = "saving a checkpoint"
        self._progress.saving += 1
        await asyncio.shield(self._start_save_task(self._begin_save()))

    def _start_save_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._background.create_task(work)
        self._save_tasks.add(task)
        task.add_done_callback(self._save_tasks.discard)
        return task

    async def _begin_save(self) -> None:
        training, trainers = self._training, self._trainers
        started = time.monotonic()
        keys = {name: policy_key(name, "weights/version") for name in trainers}
        for name, key in keys.items():
            if key not in training.metrics:  # With no engine to feed, only what is saved is published.
                training.metrics[key] = (await trainers[name].publish(training.step)).number
        if self._saving is not None:
            await self._saving
        versions = {name: int(training.metrics[key]) for name, key in keys.items()}
        state = Checkpoint.of(training.step, versions, self._course.position, dict(training.metrics))
        checkpoints = Checkpoints(self._run.checkpoints)
        draft = await checkpoints.begin(state)
        written = asyncio.gather(*(trainer.save(draft / (name or "")) for name, trainer in trainers.items()))

        async def finish() -> None:
            with span("checkpoint", **{"longrein.step": state.step}):
                await written
                folder = await checkpoints.commit(state)
            self._progress.saved_step = state.step
            self._progress.saving -= 1
            await self._tell("on_checkpoint", folder)
            await checkpoints.prune(self._schedule.trainer.keep_checkpoints, training.history)
            for name in trainers:
                store, keep = WeightStore.of(self._run.of(name)), self._schedule.trainer.keep_snapshots
                await asyncio.to_thread(store.prune, keep, checkpoints.versions(name).values())

        self._saving = self._start_save_task(finish())
        training.metrics["time/checkpoint"] = time.monotonic() - started

    async def _tell(self, event: str, *details: object) -> None:
        await tell(self._schedule.callbacks, event, self._training, *details)


def _why_skipped(metrics: Metrics, policy: str | None) -> tuple[str, str]:
    """With the fix."""
    if policy_key(policy, "train/updates") in metrics:
        return "its gradient is not finite", "Lower trainer.learning_rate"
    if metrics.get(policy_key(policy, "train/episodes")) == 0:
        whose = "it" if policy else "a policy that is trained"
        return f"no group had two episodes in which {whose} had a turn", "Check which models the harness asks for"
    return "each episode was cut short", "Raise rollout.max_tokens"


async def write_result(run: RunFolder, progress: Progress, policies: Sequence[str] = ()) -> Trained:
    """With `policies`, of each of those."""
    progress.activity = "writing the model"
    state, _ = Checkpoints(run.checkpoints).latest()
    score = {"sft": "loss", "reward": "accuracy"}.get(run.record().command, "reward")
    lines = comparable(MetricsFile(run.metrics).read())

    def result(policy: str | None, folder: Path) -> Trained:
        key = f"eval/{score}"
        scores = {line["step"]: line.get(policy_key(policy, key), line.get(key)) for line in lines}
        return Trained(run.path, folder, state.step, scores.get(0), scores.get(state.step), score)

    async def write(own: RunFolder) -> Trained:
        folder = own.adapter if WeightStore.of(own).adapter() else own.model
        await write_weights(own, state.version_of(own.policy), folder)
        return result(own.policy, folder)

    if not policies:
        return await write(run)
    return replace(result(None, run.path / "policies"), policies={name: await write(run.of(name)) for name in policies})
