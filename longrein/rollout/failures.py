"""Telling a fault that passes, such as a daemon's restart, from one that will not."""

import math
import time
from collections import Counter
from typing import get_args

from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics, source_key
from longrein.types.errors import EpisodeStage, LongreinError

MAX_FAULTS_IN_A_ROW = 25
"""This many faults with no score in between stop the run: at once if nothing was ever scored, or else in time."""
MAX_SANDBOX_FAULTS_IN_A_ROW = 10 * MAX_FAULTS_IN_A_ROW
"""The same limit for sandboxes that cannot be set up, while they are of fewer than `MAX_FAULTS_IN_A_ROW` tasks."""
MAX_EXCESS_LOSSES = 100
"""By how many the lost episodes must outnumber the scored ones for most episodes to count as failing."""
PATIENCE_SECONDS = 300
"""How long either kind of trouble must last before it stops a run that has worked."""
_MAX_RETRY_DELAY_SECONDS = 30


class FaultLog:
    """A count of a run's faults, which raises a `LongreinError` once they show that the run cannot work.

    Two things stop a run. One is a streak: many faults in a row, with no episode scored in between. The other is that
    for a long time more episodes are lost, after all their retries, than are scored.
    """

    def __init__(self) -> None:
        self._counts_by_stage = Counter[EpisodeStage]()
        self._counts_by_source = Counter[str]()
        self._has_scored = False
        self._streak_causes: list[str] = []
        self._streak_tasks: set[str] = set()
        self._streak_began = 0.0
        self._excess_losses = 0
        self._losses_began = 0.0
        self._first_loss_cause = ""

    def take_metrics(self) -> Metrics:
        """Return how many attempts have failed since the last call: in all, by stage and by source."""
        metrics: Metrics = {"train/faults": self._counts_by_stage.total()}
        for stage in get_args(EpisodeStage):
            metrics[f"faults/{stage}"] = self._counts_by_stage[stage]
        self._counts_by_stage.clear()
        for name, count in self._counts_by_source.items():
            metrics[source_key(name, "train/faults")] = count
            self._counts_by_source[name] = 0
        return metrics

    def retry_delay(self, failures: int) -> float:
        """Return the seconds to wait after an episode has failed so often. They grow with the length of the streak."""
        if not (failures and self._streak_causes and self._has_scored):
            return 0
        streak_seconds = time.monotonic() - self._streak_began
        return min(_MAX_RETRY_DELAY_SECONDS, failures + streak_seconds)

    def note_success(self) -> None:
        """Note that an episode was scored, which ends the streak."""
        self._streak_causes.clear()
        self._streak_tasks.clear()
        self._has_scored = True
        self._excess_losses = max(0, self._excess_losses - 1)

    def note_fault(self, task_id: str, cause: str, oldest_running: float, stage: EpisodeStage = "other") -> None:
        """Note that an attempt has failed, and raise if the streak is too long.

        `oldest_running` is when the longest-running agent started, or infinity if none is at work. Faults come sooner
        than scores, so an agent that has run since before the streak may yet end it.
        """
        self._counts_by_stage[stage] += 1
        if not self._streak_causes:
            self._streak_began = time.monotonic()
        if cause not in self._streak_causes:
            log.warning("An episode failed, and is not scored", task=task_id, cause=cause)
        self._streak_causes.append(cause)
        self._streak_tasks.add(task_id)

        length = len(self._streak_causes)
        if length < MAX_FAULTS_IN_A_ROW:
            return
        if stage == "sandbox":  # A suite may refuse some of its tasks as they are set up, while the rest are sound.
            few_tasks = len(self._streak_tasks) < MAX_FAULTS_IN_A_ROW and length < MAX_SANDBOX_FAULTS_IN_A_ROW
            if few_tasks or oldest_running < math.inf:
                return
        is_hopeless = not self._has_scored and oldest_running > self._streak_began
        if is_hopeless or time.monotonic() - self._streak_began > PATIENCE_SECONDS:
            raise LongreinError(f"{length} episodes in a row failed. The first cause: {self._streak_causes[0]}")

    def note_source_fault(self, source_name: str) -> None:
        """Note a failed attempt at a training task of this source. If all fail, this is the source's only figure."""
        self._counts_by_source[source_name] += 1

    def note_lost_episode(self, cause: str, pending: int) -> None:
        """Note that an episode has used up its retries, and raise if most episodes have long been failing.

        The `pending` episodes may yet be scored, so they count against the losses.
        """
        if not self._excess_losses:
            self._losses_began = time.monotonic()
            self._first_loss_cause = cause
        limit = MAX_EXCESS_LOSSES + pending
        self._excess_losses = min(self._excess_losses + 1, limit)  # So that an outage that has passed is forgotten.
        seconds = time.monotonic() - self._losses_began
        if self._excess_losses == limit and seconds > PATIENCE_SECONDS:
            raise LongreinError(
                f"For {seconds:.0f} s, most episodes have failed. The first cause: {self._first_loss_cause}"
            )
