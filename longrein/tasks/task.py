"""A task, a suite of them, and what a verifier gets to see."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from longrein.core.plugins import Plugin
from longrein.sandboxes.sandbox import CommandResult, Sandbox


@dataclass(frozen=True)
class Score:
    reward: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    log: str = ""


@dataclass(frozen=True)
class Attempt:
    """An episode whose harness has exited and whose key is revoked."""

    task: "Task"
    sandbox: Sandbox | None
    """None if the harness is a function."""
    harness: CommandResult
    """What a function returned is its `stdout`."""
    replies: tuple[str, ...]
    """The text of each reply that the model gave."""


class Verifier(Protocol):
    async def score(self, attempt: Attempt) -> Score:
        """Raises `Fault` if it fails for a reason that the agent did not bring about."""


@dataclass(frozen=True)
class Task:
    id: str
    prompt: str
    verifier: Verifier | None = None
    """Without one, the harness is a function that returns the reward."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Put in the sandbox before the harness starts."""
    image: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


class TaskSuite(Plugin):
    entry_points: ClassVar[str] = "longrein.tasks"
    default_kind: ClassVar[str] = "jsonl"

    @abstractmethod
    def load(self) -> list[Task]:
        """Every task, checked. A bad one raises `LongreinError`, before the run starts."""
