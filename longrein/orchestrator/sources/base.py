"""The interface between the training loop and its data."""

from collections.abc import Sequence
from typing import Any, Protocol

from longrein.orchestrator.policy_runtime import StepResult, Versions
from longrein.rollout.task_order import SamplerState
from longrein.telemetry.metrics import Metrics


class TrainSource(Protocol):
    """Where the training loop gets its batches: rollouts, rows of a data file, or another run's episodes.

    For each step the loop calls `next_batch`, has the trainers take a step on it, and calls `batch_ended`. If that
    batch moved no weight, it does so again for the same step. The step's versions are stored meanwhile, so
    `versions_published` may come before or after `batch_ended`, and during the next `next_batch`.
    """

    @property
    def sampler_state(self) -> SamplerState:
        """The source's place in its data. A checkpoint keeps it, and a resumed run makes its source from it."""

    async def next_batch(self) -> Sequence[Any]:
        """Return one step's data, in the form that the trainer's objective takes.

        A source whose wait may never end raises `WaitInterrupted` when the run is asked to pause, save or stop.
        """

    async def batch_ended(self, result: StepResult) -> Metrics:
        """Take note of what came of the last batch, and return the source's own figures for it."""

    async def versions_published(self, versions: Versions) -> None:
        """Take note of a step's versions, which no engine has yet."""
