"""Telling a fault that passes, such as a daemon's restart, from one that will not."""

import math
import time
from collections import Counter
from typing import get_args

from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics, source_key
from longrein.types.episodes import EpisodeStage
from longrein.types.errors import LongreinError

IN_A_ROW, PATIENCE_SECONDS = 25, 300
"""That many with no episode scored in between stop the run: at once if none ever was, or else after that long."""
OF_FEW_TASKS = 10 * IN_A_ROW
"""The same for sandboxes that cannot be set up, while fewer than `IN_A_ROW` tasks have had one."""
LEAD = 100
"""By how many the lost episodes must outnumber the scored ones, over that long, for most to count as failing."""


class FaultLog:
    def __init__(self) -> None:
        self._counts = Counter[EpisodeStage]()
        self._source_counts = Counter[str]()
        self._streak: list[str] = []
        self._streak_tasks: set[str] = set()
        self._streak_began = 0.0
        self._has_worked = False
        self._lead, self._lead_began, self._first_loss = 0, 0.0, ""

    def take_metrics(self) -> Metrics:
        """How many episodes have failed since the last time it was asked."""
        counts, self._counts = self._counts, Counter()
        metrics: Metrics = {"train/faults": counts.total()}
        metrics |= {f"faults/{stage}": counts[stage] for stage in get_args(EpisodeStage)}
        for name, count in self._source_counts.items():
            metrics[source_key(name, "train/faults")] = count
            self._source_counts[name] = 0
        return metrics

    def note_source(self, name: str) -> None:
        """A try at a training task of this source has failed. If all do, this is the source's only figure."""
        self._source_counts[name] += 1

    def pause(self, tries: int) -> float:
        """Seconds to wait after so many tries. They grow with the length of the trouble."""
        troubled = time.monotonic() - self._streak_began if self._streak and self._has_worked else 0
        return min(30, tries + troubled) if tries and troubled else 0

    def note_success(self) -> None:
        self._streak.clear()
        self._streak_tasks.clear()
        self._has_worked = True
        self._lead = max(0, self._lead - 1)

    def note_loss(self, cause: str, pending: int) -> None:
        """An episode has used up its tries. The `pending` ones may yet be scored, so they count against the lead."""
        if not self._lead:
            self._lead_began, self._first_loss = time.monotonic(), cause
        self._lead = min(self._lead + 1, LEAD + pending)  # So that an outage which has passed is soon forgotten.
        if self._lead == LEAD + pending and (seconds := time.monotonic() - self._lead_began) > PATIENCE_SECONDS:
            raise LongreinError(f"For {seconds:.0f} s, most episodes have failed. The first cause: {self._first_loss}")

    def note(self, task_id: str, cause: str, oldest_running: float, stage: EpisodeStage = "other") -> None:
        """Faults come sooner than scores, so an agent that has run since before them may yet end the streak."""
        self._counts[stage] += 1
        if not self._streak:
            self._streak_began = time.monotonic()
        if cause not in self._streak:
            log.warning("An episode failed, and is not scored", task=task_id, cause=cause)
        self._streak.append(cause)
        self._streak_tasks.add(task_id)
        if stage == "sandbox":  # A suite may refuse some of its tasks as they are set up, while the rest are sound.
            few_tasks = len(self._streak_tasks) < IN_A_ROW and len(self._streak) < OF_FEW_TASKS
            if few_tasks or oldest_running < math.inf:
                return
        hopeless = not self._has_worked and oldest_running > self._streak_began
        lasting = hopeless or time.monotonic() - self._streak_began > PATIENCE_SECONDS
        if len(self._streak) >= IN_A_ROW and lasting:
            raise LongreinError(f"{len(self._streak)} episodes in a row failed. The first cause: {self._streak[0]}")
