"""Counting what a step does, over however many passes and updates it makes."""

import math
from collections import defaultdict
from statistics import fmean

from longrein.telemetry.metrics import Metrics
from longrein.trainer.backends.base import TrainModel
from longrein.trainer.batch import BatchOutput
from longrein.trainer.protocol import SkipReason, StepReport


class StepTally:
    """The counts and metrics of one step, from which its `StepReport` is made.

    A step may make several updates, and each gives its own value of a metric. The method that records a value says
    how they are reduced to one: `add` sums them, and `average` takes the mean of those that are finite.
    """

    def __init__(self) -> None:
        self.updates = 0
        self.skipped_updates = 0
        self._computed_tokens = 0
        self._tree_tokens = 0
        self._sums: defaultdict[str, int] = defaultdict(int)
        self._averaged: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, key: str, count: int) -> None:
        """Record a count, of which the step reports the sum."""
        self._sums[key] += count

    def average(self, key: str, value: float) -> None:
        """Record a value, of which the step reports the mean."""
        if math.isfinite(value):
            self._averaged[key].append(value)

    def record_pass(self, output: BatchOutput) -> None:
        """Record the size of a backward pass through the policy, and how evenly it loaded any experts."""
        self._computed_tokens += output.computed_tokens
        self._tree_tokens += output.tree_tokens
        self.add("train/computed_tokens", output.computed_tokens)
        self.add("train/tree_tokens", output.tree_tokens)
        loads = output.expert_loads[output.expert_loads.any(1)]  # Dense layers have no load.
        if len(loads):
            self.average("experts/load_max", float(loads.max(1).mean()) * loads.shape[1])
            self.average("experts/idle_share", float((loads == 0).mean()))
        for name, value in output.aux_losses.items():
            self.average(f"aux_loss/{name}", value)
        if output.draft_agreement is not None:
            self.average("train/draft_agreement", output.draft_agreement)

    def update_policy(self, policy: TrainModel, learning_rate: float) -> None:
        """Apply the policy's accumulated gradient, and record whether it was finite."""
        grad_norm = policy.optim_step(learning_rate)
        if math.isfinite(grad_norm):
            self.updates += 1
        else:
            self.skipped_updates += 1
        self.average("train/grad_norm", grad_norm)
        self.average("train/learning_rate", learning_rate)

    def report(self, *, episodes: int) -> StepReport:
        """Make the report of a step that used this many episodes or examples."""
        metrics: Metrics = dict(self._sums)
        for key, values in self._averaged.items():
            metrics[key] = fmean(values)
        if self.updates or self.skipped_updates:
            metrics["train/updates"] = self.updates
            metrics["train/skipped_updates"] = self.skipped_updates
        if self._tree_tokens:
            metrics["train/computed_ratio"] = self._computed_tokens / self._tree_tokens
        return StepReport(
            updates=self.updates,
            skipped_updates=self.skipped_updates,
            skip_reason=SkipReason.NON_FINITE_GRADIENT if self.skipped_updates else None,
            episodes=episodes,
            computed_tokens=self._computed_tokens,
            tree_tokens=self._tree_tokens,
            metrics=metrics,
        )
