"""A harness says how to start an agent, with nothing but a URL, a key and the agent's own settings."""

import inspect
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, model_validator

from longrein.config.plugins import Plugin, find
from longrein.runtime.private_files import files_under
from longrein.sandboxes.bundles import Bundle
from longrein.types.side_calls import SideRule, check_rule

FOLDER = "/tmp/harness"
"""Where a harness's own files go in the sandbox, clear of the task's."""
Rules = list[Annotated[SideRule, AfterValidator(check_rule)]]


@dataclass(frozen=True)
class Assignment:
    prompt: str
    base_url: str
    """Ends in /v1."""
    api_key: str
    model: str
    context_window: int
    """The most tokens in a prompt and its reply. A harness that knows this compacts in time."""
    max_tokens: int
    """How much of the window to keep free for a reply."""
    benchmark: str | None = None
    """Such as "swebench", for a harness that has its own settings for a benchmark."""

    @property
    def root_url(self) -> str:
        """Without /v1, as Anthropic's and Google's clients take it."""
        return self.base_url.removesuffix("/v1")


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """By their path in the sandbox."""
    stdin: str = ""
    logs: Sequence[str] = ()
    """Glob patterns of the harness's own logs, which are kept with the episode."""


class AnyHarness(Plugin):
    """The `[harness]` table, whose kind is a `Harness` or an async function."""

    entry_points: ClassVar[str] = "longrein.harnesses"
    default_kind: ClassVar[str] = "command"

    side_calls: Rules = []
    """Calls that are not trained. Setting it replaces an adapter's own rules."""
    side_model: str | None = None
    """A litellm model to answer those calls in the policy's place."""

    @model_validator(mode="after")
    def _model_needs_rules(self) -> Self:
        if self.side_model and not self.side_calls:
            raise ValueError("side_model would get no calls, as there are no side_calls rules")
        return self

    def input_files(self) -> list[Path]:
        """The files on this machine that make up the agent: its own code, and those that its settings name."""
        code = inspect.getmodule(find(self.entry_points, self.kind) if self.kind else type(self))
        named = [item for _, value in self for item in (value if isinstance(value, list) else [value])]
        paths = [item for item in named if isinstance(item, Path)]
        if file := getattr(code, "__file__", None):
            paths.append(Path(file))
        return [file for path in paths for file in files_under(path)]

    @classmethod
    def class_for(cls, kind: str, found: Any) -> Any:
        if inspect.iscoroutinefunction(found):
            return FunctionHarness
        if not (isinstance(found, type) and issubclass(found, Harness)):
            raise ValueError(f"{kind!r} must be a subclass of longrein.Harness, or an `async def` function")
        return found


class FunctionHarness(AnyHarness):
    """`async def agent(task, base_url)`, which runs in the controller with no sandbox."""


class Harness(AnyHarness):
    """A program that runs in a sandbox."""

    def bundle(self) -> Bundle | None:
        """What to install, once, for it to run in any image."""
        return None

    def read_files(self, private: Collection[Path]) -> None:
        """Is called once before the run, with the files on this machine that no agent may see."""

    @abstractmethod
    def launch(self, assignment: Assignment) -> Launch: ...
