"""The loop that every kind of training shares: take a batch, train, sync the weights, save, evaluate and log."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from longrein.orchestrator.callbacks import Callback, Training, run_callbacks
from longrein.orchestrator.checkpoint_writer import CheckpointWriter
from longrein.orchestrator.control import WaitInterrupted
from longrein.orchestrator.policy_runtime import PolicyRuntimes, Versions
from longrein.orchestrator.run import Run
from longrein.orchestrator.skipped_steps import SkippedSteps
from longrein.orchestrator.sources.base import TrainSource
from longrein.orchestrator.state import Phase
from longrein.telemetry.metrics import Metrics, best_step
from longrein.telemetry.spans import span
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError

_Publication = asyncio.Task[Versions] | None
"""A step's versions, which may still be on their way into the store. None if there is nothing to wait for."""
_THROUGHPUTS = {
    "throughput/episodes": ("train/episodes", "time/step"),
    "throughput/sampled_tokens": ("train/sampled_tokens", "time/step"),
    "throughput/trained_tokens": ("train/computed_tokens", "time/train"),
}
"""Each rate, with the count and the seconds that it is made from."""


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """When the loop ends, saves and evaluates."""

    steps: int
    trainer: BackendConfig
    """The table that says how often to save, and how many checkpoints and snapshots to keep."""
    callbacks: Sequence[Callback] = ()
    evaluate: Callable[[], Awaitable[Metrics]] | None = None
    """Scores the held-out data. None if the config has no `[eval]`."""
    evaluate_every: int | None = None
    """The steps between evaluations. There is always one at step 0 and one at the end."""


class TrainLoop:
    """The training loop of `train`, `sft`, `reward` and `replay`. Start reading at `_take_steps`."""

    def __init__(self, run: Run, settings: LoopSettings, source: TrainSource, policies: PolicyRuntimes) -> None:
        checkpoint = run.resume_point.checkpoint
        self._run = run
        self._control = run.control
        self._settings = settings
        self._source = source
        self._policies = policies
        self._training = Training(
            run_dir=run.folder.path,
            steps=settings.steps,
            step=checkpoint.step,
            history=run.metrics.history(),
            metrics=dict(checkpoint.metrics),
            _control=run.control,
        )
        self._notify = partial(run_callbacks, settings.callbacks, self._training)
        self._skipped_steps = SkippedSteps(policies)
        self._checkpoints = CheckpointWriter(
            run, settings.trainer, self._training, source, policies, on_saved=partial(self._notify, "on_checkpoint")
        )
        self._task_group = asyncio.TaskGroup()
        self._last_line: asyncio.Task[None] | None = None
        """The writing of the last step's line, which waits for that step's versions while the next step begins."""

    async def run(self) -> None:
        """Train from the run's resume point until the last step, or until the run is asked to stop."""
        async with self._policies.publishing(), self._task_group, self._checkpoints.writing():
            await self._take_steps()
        await self._notify("on_end")
        await self._policies.wait_for_engines(self._policies.versions)

    async def _take_steps(self) -> None:
        training = self._training
        if not any(line["step"] == training.step for line in training.history):
            await self._conclude_step(None)  # This is step 0, or a step that was saved and then interrupted.
        await self._notify("on_start")
        start_metrics: Metrics = {"time/start": time.monotonic() - self._run.state.step_began}
        self._run.state.reach(training.step)

        while training.step < training.steps:
            await self._wait_while_paused()
            if self._control.stop_requested:
                break
            try:
                with span("step", **{"longrein.step": training.step + 1}):
                    metrics, publication = await self._train_step(training.step + 1)
            except WaitInterrupted:
                await self._save_if_requested()
                continue
            training.metrics = metrics | start_metrics
            start_metrics = {}
            training.step += 1
            self._run.state.reach(training.step)
            if self._has_step_callbacks():  # They may read the step's versions.
                await self._add_weight_metrics(publication)
                publication = None
            await self._notify("on_step")
            await self._conclude_step(publication)
        await self._save()  # The request to stop may have come after the step was concluded.

    async def _train_step(self, step: int) -> tuple[Metrics, _Publication]:
        """Train on batches until one moves the weights, which then go to the engines in the background."""
        started = time.monotonic()
        skipped_updates = 0
        while True:
            batch = await self._source.next_batch()
            self._run.state.phase = Phase.TRAINING
            result = await self._policies.train(step, batch, self._source.versions_published)
            batch_metrics = await self._source.batch_ended(result)
            self._skipped_steps.check(step, result)
            skipped_updates += result.skipped_updates
            if result.updated:
                break
        await self._wait_for_last_line()
        metrics = result.metrics | batch_metrics
        metrics |= {"train/skipped_updates": skipped_updates, "time/step": time.monotonic() - started}
        return metrics | _throughputs(metrics), result.publication

    async def _conclude_step(self, publication: _Publication) -> None:
        """Save and evaluate if either is due, and write the step's line. Only those two wait for its versions."""
        training = self._training
        control = self._control
        is_last = training.step == training.steps or control.stop_requested
        is_save_due = is_last or control.save_requested or training.step % self._settings.trainer.checkpoint_every == 0
        if publication is not None and not is_save_due and not self._is_evaluation_due(is_last=is_last):
            self._last_line = self._task_group.create_task(self._write_line_when_published(publication))
            return
        await self._add_weight_metrics(publication)
        if is_save_due:
            await self._checkpoints.save()  # It comes first, so that it is written while the evaluation runs.
        if self._is_evaluation_due(is_last=is_last):
            await self._evaluate()
            is_best = best_step([*training.history, {"step": training.step, **training.metrics}]) == training.step
            if is_best or control.save_requested or control.stop_requested:
                await self._checkpoints.save()
        control.save_requested = False
        control.evaluation_requested = False
        self._write_line()

    def _has_step_callbacks(self) -> bool:
        return any(type(callback).on_step is not Callback.on_step for callback in self._settings.callbacks)

    async def _add_weight_metrics(self, publication: _Publication) -> None:
        """Wait for the step's versions, and add their figures and the engines' to its metrics."""
        if publication is not None:
            versions = await asyncio.shield(publication)
            await self._policies.wait_until_stored()
            self._training.metrics |= self._policies.take_engine_metrics(versions)

    async def _write_line_when_published(self, publication: _Publication) -> None:
        await self._add_weight_metrics(publication)
        self._write_line()

    def _write_line(self) -> None:
        training = self._training
        if training.metrics:
            training.history.append(self._run.metrics.log(training.step, training.metrics))

    async def _wait_for_last_line(self) -> None:
        if self._last_line is not None:
            await self._last_line

    async def _save(self) -> None:
        """Begin a checkpoint between steps. It holds the last step's metrics, so those must be whole."""
        await self._wait_for_last_line()
        await self._checkpoints.save()

    def _is_evaluation_due(self, *, is_last: bool) -> bool:
        if self._control.evaluation_requested:
            return True
        if self._settings.evaluate is None:
            return False
        step = self._training.step
        every = self._settings.evaluate_every
        return is_last or step == 0 or (every is not None and step % every == 0)

    async def _evaluate(self) -> None:
        if self._settings.evaluate is None:
            raise LongreinError("A callback asks for an evaluation, and the config has no [eval] table.")
        self._run.state.phase = Phase.EVALUATING
        with span("evaluation", **{"longrein.step": self._training.step}):
            await self._policies.wait_for_engines(self._policies.versions)
            self._training.metrics |= await self._settings.evaluate()
        await self._notify("on_evaluation")

    async def _wait_while_paused(self) -> None:
        """Wait out a pause, and save meanwhile if asked to. Rollout stops by itself, at the staleness bound."""
        control = self._control
        if not control.pause_requested:
            return
        await self._wait_for_last_line()
        with span("paused"):
            while control.pause_requested and not control.stop_requested:
                if control.save_requested:
                    await self._save_if_requested()
                else:
                    self._run.state.pause()
                    await control.wait_for_request()

    async def _save_if_requested(self) -> None:
        if self._control.save_requested:
            self._control.save_requested = False
            await self._save()


def _throughputs(metrics: Metrics) -> Metrics:
    rates = {}
    for key, (count_key, seconds_key) in _THROUGHPUTS.items():
        if count_key in metrics:
            rates[key] = metrics[count_key] / metrics[seconds_key]
    return rates
