"""The interface between the episode runner and the workers that carry out episodes, here or on a cluster."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from longrein.tasks.task import Task
from longrein.types.episodes import EpisodeSettings, Outcome

MODEL_SECONDS = "longrein.model_seconds"
"""The attribute of an attempt's "agent" span that says how long the agent waited for the model."""


@dataclass(frozen=True, kw_only=True)
class AttemptResult:
    """The end of one attempt: a reward or a fault, and the episode under which it is stored."""

    episode_id: str
    """The stored episode's id. It is empty if the worker was lost before it could hand the episode over."""
    outcome: Outcome


class EpisodeAttempt(Protocol):
    """One attempt at an episode, which its caller takes through three stages in order.

    The stages are separate because only `run` needs one of the `rollout.concurrency` slots: sandboxes are prepared
    ahead, and grading goes on after the slot has been given back. A fault in any stage is not raised. It ends the work,
    and `grade` returns it in the outcome. Call all three from the task that entered the attempt's context.
    """

    async def prepare(self) -> bool:
        """Start the task's sandbox, and return whether that worked. If it did not, skip `run`."""

    async def run(self) -> None:
        """Open the episode at the gateway, and run the agent until it exits or reaches a limit."""

    async def grade(self) -> AttemptResult:
        """Score the agent's work, close the sandbox, and store the outcome."""


class EpisodeWorker(Protocol):
    """A place where episodes run: this process, or the rollout workers of a Ray cluster.

    A worker runs as many attempts at a time as it is given. Slots and retries belong to `EpisodeRunner`.
    """

    def attempt(self, task: Task, settings: EpisodeSettings) -> AbstractAsyncContextManager[EpisodeAttempt]:
        """Begin an attempt. Leaving the context before `grade` has returned abandons it, and closes its sandbox."""
