"""Callbacks: code of the user's that follows a training loop, and can steer it."""

import inspect
import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Self, SupportsFloat

from pydantic import PositiveInt, model_validator

from longrein.config.plugins import Plugin
from longrein.telemetry.logs import warn_once
from longrein.telemetry.metrics import Metrics, best_step, comparable
from longrein.types.errors import LongreinError

Wish = Literal["stop", "save", "evaluate"]


@dataclass
class Training:
    """What a callback sees of the loop. What it asks for happens at the end of the present step."""

    run_dir: Path
    steps: int
    step: int
    history: list[Metrics]
    """The lines of `metrics.jsonl` before this step's, those from before a resume too."""
    metrics: Metrics = field(default_factory=dict)
    """This step's. What a callback adds is written with them."""
    wanted: set[Wish] = field(default_factory=set)

    def stop(self) -> None:
        """Ends the run as its last step would: with an evaluation, a checkpoint and the model."""
        self.wanted.add("stop")

    def save(self) -> None:
        self.wanted.add("save")

    def evaluate(self) -> None:
        self.wanted.add("evaluate")


class Callback(Plugin):
    """Define any of these. Each may be async, and should be if it takes long: it runs beside the gateway."""

    entry_points: ClassVar[str] = "longrein.callbacks"
    default_kind: ClassVar[str] = "early-stop"

    def on_start(self, training: Training) -> object:
        """At the start, and at each resume."""

    def on_step(self, training: Training) -> object:
        """After the weights have moved."""

    def on_evaluation(self, training: Training) -> object:
        """`training.metrics` then has the `eval/` keys."""

    def on_checkpoint(self, training: Training, folder: Path) -> object:
        """Once it is whole. Training may have gone on meanwhile."""

    def on_end(self, training: Training) -> object:
        """Unless the run fails or is interrupted."""


async def tell(callbacks: Sequence[Callback], event: str, training: Training, *details: object) -> None:
    for callback in callbacks:
        try:
            if inspect.isawaitable(result := getattr(callback, event)(training, *details)):
                await result
        except LongreinError:
            raise
        except Exception as error:  # It is the user's code.
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise LongreinError(
                f"{event} of the callback {callback.kind} raised {error!r}, at {place.filename}, line {place.lineno}."
            ) from error
        for key, value in list(training.metrics.items()):
            if isinstance(value, SupportsFloat) and math.isfinite(value):
                training.metrics[key] = value if type(value) is int else float(value)
            else:
                warn_once(f"The callback {callback.kind} set {key!r} to what is not a finite number. It is left out.")
                del training.metrics[key]


class EarlyStop(Callback):
    patience: PositiveInt | None = None
    """Evaluations in a row that are no better than the best."""
    reward: float | None = None
    """A held-out reward that is good enough."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.patience is None and self.reward is None:
            raise ValueError("early-stop needs patience or reward")
        return self

    def on_evaluation(self, training: Training) -> None:
        lines = [*training.history, {"step": training.step, **training.metrics}]
        best = best_step(lines) or 0
        since = sum(line["step"] > best for line in comparable(lines))
        if since >= (self.patience or since + 1):
            training.stop()
        if self.reward is not None and "eval/reward" not in training.metrics:
            raise LongreinError("early-stop has a reward, and this kind of run scores none. Use patience.")
        if self.reward is not None and training.metrics["eval/reward"] >= self.reward:
            training.stop()
