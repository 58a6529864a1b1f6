"""Callbacks: code of the user's that follows a training loop, and can steer it."""

import inspect
import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Self, SupportsFloat

from pydantic import PositiveInt, model_validator
from typing_extensions import override

from longrein.config.plugins import Plugin
from longrein.orchestrator.control import RunControl
from longrein.telemetry.logs import warn_once
from longrein.telemetry.metrics import Metrics, best_step, comparable
from longrein.types.errors import LongreinError

CallbackEvent = Literal["on_start", "on_step", "on_evaluation", "on_checkpoint", "on_end"]


@dataclass
class Training:
    """What a callback sees of the loop. What it asks for happens at the end of the present step."""

    run_dir: Path
    """The run's folder."""
    steps: int
    """The step at which the run ends."""
    step: int
    """The number of steps that have been taken."""
    history: list[Metrics]
    """The lines of `metrics.jsonl` before this step's, those from before a resume too."""
    metrics: Metrics = field(default_factory=dict)
    """This step's metrics. A number that a callback adds is written with them."""
    _control: RunControl = field(default_factory=RunControl, repr=False, compare=False)

    def stop(self) -> None:
        """End the run as its last step would: with an evaluation, a checkpoint and the model."""
        self._control.request("stop")

    def save(self) -> None:
        """Save a checkpoint of this step."""
        self._control.request("checkpoint")

    def evaluate(self) -> None:
        """Score the held-out tasks after this step."""
        self._control.evaluation_requested = True


class Callback(Plugin):
    """Code that the training loop calls at five points. Define any of the methods.

    Each may be async, and should be if it takes long, since it runs on the same event loop as the gateway. An exception
    in one ends the run, with a message that names the callback.
    """

    entry_points: ClassVar[str] = "longrein.callbacks"
    default_kind: ClassVar[str] = "early-stop"

    def on_start(self, training: Training) -> object:
        """Run before the first step, and again at each resume."""

    def on_step(self, training: Training) -> object:
        """Run after each step, once the weights have moved."""

    def on_evaluation(self, training: Training) -> object:
        """Run after each evaluation, when `training.metrics` has the `eval/` keys."""

    def on_checkpoint(self, training: Training, folder: Path) -> object:
        """Run once a checkpoint is whole. Training may have gone on while it was written."""

    def on_end(self, training: Training) -> object:
        """Run after the last step, unless the run fails or is interrupted."""


async def run_callbacks(
    callbacks: Sequence[Callback], training: Training, event: CallbackEvent, *arguments: object
) -> None:
    """Call one method of each callback in turn."""
    for callback in callbacks:
        try:
            result = getattr(callback, event)(training, *arguments)
            if inspect.isawaitable(result):
                await result
        except LongreinError:
            raise
        except Exception as error:  # It is the user's code.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise LongreinError(
                f"{event} of the callback {callback.kind} raised {error!r}, at {frame.filename}, line {frame.lineno}."
            ) from error
        _keep_only_numbers(training.metrics, callback)


def _keep_only_numbers(metrics: Metrics, callback: Callback) -> None:
    """Turn what a callback has added, such as NumPy's numbers, into what JSON can hold."""
    for key, value in list(metrics.items()):
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            warn_once(f"The callback {callback.kind} set {key!r} to what is not a finite number. It is left out.")
            del metrics[key]
        elif type(value) is not int:
            metrics[key] = float(value)


class EarlyStop(Callback):
    """Ends the run when the held-out score stops improving, or is good enough.

    It looks at evaluations, so it needs `eval.every`. Give `patience`, `reward` or both.
    """

    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row that are no better than the best."""
    reward: float | None = None
    """Stop once the held-out reward is at least this."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.patience is None and self.reward is None:
            raise ValueError("early-stop needs patience or reward")
        return self

    @override
    def on_evaluation(self, training: Training) -> None:
        if self.patience is not None:
            lines = [*training.history, {"step": training.step, **training.metrics}]
            best = best_step(lines) or 0
            evaluations_since_best = sum(line["step"] > best for line in comparable(lines))
            if evaluations_since_best >= self.patience:
                training.stop()
        if self.reward is not None:
            if "eval/reward" not in training.metrics:
                raise LongreinError("early-stop has a reward, and this kind of run scores none. Use patience.")
            if training.metrics["eval/reward"] >= self.reward:
                training.stop()
