"""A harness says how to start an agent, with nothing but a URL, a key and the agent's own settings."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from longrein.core.plugins import Plugin
from longrein.sandboxes.bundles import Bundle

FOLDER = "/tmp/harness"
"""Where a harness's own files go in the sandbox, clear of the task's."""


@dataclass(frozen=True)
class Assignment:
    prompt: str
    base_url: str
    """Ends in /v1."""
    api_key: str
    model: str


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """By their path in the sandbox."""


class Harness(Plugin):
    entry_points: ClassVar[str] = "longrein.harnesses"
    default_kind: ClassVar[str] = "command"

    def bundle(self) -> Bundle | None:
        """What to install, once, for it to run in any image."""
        return None

    @abstractmethod
    def launch(self, assignment: Assignment) -> Launch: ...
