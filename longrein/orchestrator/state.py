"""How far a run has come. The run writes it, and the display, the status route and the watchdog read it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Protocol

from longrein.telemetry.metrics import Metrics

_STEPS_FOR_PACE = 10


class Phase(Enum):
    """What a run is doing. Each value completes the sentence "The run is ..."."""

    CHECKING_CONFIG = "checking the config"
    READING_DATA = "reading the data"
    CHECKING_CHECKPOINT = "checking the checkpoint"
    LOADING_MODEL = "loading the model"
    WAITING_FOR_EPISODES = "waiting for episodes"
    WAITING_FOR_REWARDS = "waiting for rewards"
    TRAINING = "training"
    EVALUATING = "evaluating"
    SAVING = "saving a checkpoint"
    PAUSED = "paused"
    FINISHING_CHECKPOINT = "finishing a checkpoint"
    WRITING_MODEL = "writing the model"


class EpisodeActivity(Protocol):
    """A live view of a run's episodes, for display. Another thread may read it."""

    @property
    def running(self) -> int:
        """The number of episodes that are running now."""

    def describe(self) -> str:
        """Say in words what the run is waiting for, and where its episodes are."""


class RunState:
    """A run's phase and counters.

    A command starts in `CHECKING_CONFIG` and reaches `LOADING_MODEL` once its folder is open. Each step then goes from
    one of the two waiting phases, if it needs episodes, to `TRAINING`, and on to `SAVING`, `EVALUATING` and `PAUSED` as
    those are due. A run ends in `WRITING_MODEL`, or in `FINISHING_CHECKPOINT` if it is interrupted during a save.
    """

    def __init__(self) -> None:
        self.phase = Phase.CHECKING_CONFIG
        self.step = 0
        self.steps = 0
        """The step at which the run ends, or 0 if it takes none."""
        self.saved_step: int | None = None
        """The step from which a resume would start, or None before there is a run to resume."""
        self.saves_in_progress = 0
        self.episodes_ended = 0
        self.latest: Metrics = {}
        """The last value of each metric."""
        self.step_began = time.monotonic()
        """When the last step ended, or the run began."""
        self.evaluation_seconds = 0.0
        """How long the last evaluation took, which the one at the end will take again."""
        self._step_ends = deque[float](maxlen=_STEPS_FOR_PACE + 1)
        self._episodes: EpisodeActivity | None = None

    def resume_from(self, step: int, *, steps: int, latest: Metrics) -> None:
        """Set the counters to those of a checkpoint."""
        self.step = step
        self.steps = steps
        self.saved_step = step
        self.saves_in_progress = 0
        self.latest = latest

    def reach(self, step: int) -> None:
        """Note that a step has just ended."""
        self.step = step
        self.step_began = time.monotonic()
        self._step_ends.append(self.step_began)

    def pause(self) -> None:
        """Enter the paused phase, and forget the pace, of which the step that spans a pause says nothing."""
        self.phase = Phase.PAUSED
        self._step_ends.clear()

    @contextmanager
    def showing(self, episodes: EpisodeActivity) -> Iterator[None]:
        """Describe these episodes for the length of the block."""
        outer_episodes = self._episodes
        self._episodes = episodes
        try:
            yield
        finally:
            self._episodes = outer_episodes

    @property
    def waits_for_episodes(self) -> bool:
        """True in the phases in which an episode that ends brings the run forward."""
        return self.phase in (Phase.WAITING_FOR_EPISODES, Phase.WAITING_FOR_REWARDS, Phase.EVALUATING)

    @property
    def description(self) -> str:
        """The phase in words, with what the episodes are doing if the run waits for them."""
        episodes = self._episodes
        if episodes is not None and self.waits_for_episodes:
            return episodes.describe()
        return self.phase.value

    @property
    def running(self) -> int | None:
        """The number of episodes that are running now, or None for a run without any, such as SFT."""
        episodes = self._episodes
        return None if episodes is None else episodes.running

    @property
    def seconds_left(self) -> float | None:
        """An estimate from the pace of the last steps, or None before there is one."""
        step_ends = list(self._step_ends)
        if len(step_ends) < 2:
            return None
        seconds_per_step = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)
        seconds_into_step = time.monotonic() - step_ends[-1]
        return max(0, seconds_per_step * (self.steps - self.step) + self.evaluation_seconds - seconds_into_step)
