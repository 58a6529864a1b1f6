"""A verifier's table, which picks a shell command, a Python function, a judge, or a weighted rubric of those."""

import dataclasses
import functools
import inspect
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from longrein.config.base import CommandLine, Config, MayHoldKeys, Timeout
from longrein.config.plugins import anchored, load_attribute
from longrein.engines.clients.hosted import require_litellm
from longrein.sandboxes.sandbox import argument_problem
from longrein.tasks.command_verifier import CommandVerifier
from longrein.tasks.function_verifier import FunctionVerifier, rewards_seen_from
from longrein.tasks.judge import Judge
from longrein.tasks.task import Attempt, Score, Verifier, VerifierError
from longrein.tasks.work import WorkRules
from longrein.types.errors import LongreinError


def _check_path(path: str) -> str:
    if not PurePosixPath(path).name or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError(f"{path!r} must be a file's path, with no '..' in it")
    return path


Files = dict[Annotated[str, AfterValidator(_check_path)], str]
_INHERITED = ("judge", "timeout", "paths", "keep", "live", "in_place")
_DEFAULT_SECONDS = 300
_KINDS = ("command", "function", "criterion", "rubric")


class VerifierConfig(Config):
    command: CommandLine[str | None] = Field(None, pattern=r"\S")
    function: str | None = None
    criterion: str | None = Field(None, pattern=r"\S")
    """What a judge is asked."""
    rubric: list["VerifierConfig"] | None = Field(None, min_length=1)
    judge: str | None = None
    """A litellm model, for the criteria here."""
    files: MayHoldKeys[Files] = {}
    timeout: Timeout[PositiveFloat | None] = None
    """By default that of the rubric around it, or 300 seconds."""
    paths: tuple[Annotated[str, Field(pattern=r"^(/|~/)[^/]")], ...] = ()
    """Absolute paths that hold the agent's work, besides the work folder and those that the prompt names."""
    keep: tuple[str, ...] = ()
    """Glob patterns of files that are the agent's work, although they look planted, such as tests that it is to fix."""
    live: bool = False
    """Whether the agent's servers stay up, and answer the verifier on their ports of 127.0.0.1."""
    in_place: bool = False
    """Whether to grade in the agent's own sandbox, which it may have tampered with, and not in a clean one."""
    lowest: float = Field(0.0, le=0)
    """The lowest reward that a function gives, which is also that of an agent that breaks it."""
    name: str | None = None
    """In a rubric: the metric for this item's score."""
    weight: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _command_alone(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str) else value

    @field_validator("command")
    @classmethod
    def _fits_an_argument(cls, command: str | None) -> str | None:
        if command is None:
            return None
        if problem := argument_problem(command):
            raise ValueError(f'it {problem}. Put a script in "files", and run that')
        return command.replace("\r\n", "\n")  # A cell that was typed on Windows has line ends that no shell takes.

    @field_validator("function")
    @classmethod
    def _anchor(cls, name: str | None, info: ValidationInfo) -> str | None:
        return name and anchored(name, (info.context or {}).get("folder", Path()))

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError('give one of "command", "function", "criterion" and "rubric"')
        if self.files and not (self.command or self.function):
            raise ValueError('"files" go with a "command" or a "function"')
        if self.rubric and not any(item.weight > 0 for item in self.rubric):
            raise ValueError("a rubric needs an item with a positive weight")
        if self.lowest and not self.function:
            raise ValueError('"lowest" goes with a "function"')
        if self.criterion and (self.paths or self.keep or self.live or self.in_place):
            raise ValueError('a "criterion" sees only the conversation, so it takes no paths, keep, live or in_place')
        if self.in_place and (self.paths or self.keep):
            raise ValueError('with "in_place" the verifier sees everything, so it takes no "paths" or "keep"')
        return self

    def build(self, around: "VerifierConfig | None" = None) -> Verifier:
        """`around` is the rubric that this is an item of, whose settings hold where the item has none."""
        own = self
        if around is not None:
            inherited = {key: getattr(around, key) for key in _INHERITED if key not in self.model_fields_set}
            own = self.model_copy(update=inherited)
        if own.rubric:
            names = [item.name or f"item_{number}" for number, item in enumerate(own.rubric, 1)]
            return Rubric([(name, item.weight, item.build(own)) for name, item in zip(names, own.rubric, strict=True)])
        timeout = own.timeout or _DEFAULT_SECONDS
        rules = _work_rules(own.paths, own.keep, own.live, own.in_place)
        if own.command is not None:
            return CommandVerifier(own.command, own.files, timeout, rules, is_penalty=own.weight < 0)
        if own.function is not None:
            if not callable(function := load_attribute(own.function)):
                raise LongreinError(f"{own.function} is not a function.")
            seen = rewards_seen_from(own.function)
            return FunctionVerifier(own.function, function, timeout, rules, own.lowest, own.files, seen)
        if own.judge is None:
            raise LongreinError('a "criterion" needs a "judge", which is a litellm model\'s name.')
        require_litellm(own.judge)
        return Judge(own.judge, str(own.criterion), timeout)


_work_rules = functools.cache(WorkRules)  # A million rows then share one.


@dataclass(frozen=True)
class Rubric:
    """The weighted sum of its items, over the sum of the positive weights. So a negative weight is a penalty."""

    items: Sequence[tuple[str, float, Verifier]]

    @property
    def reward_range(self) -> tuple[float, float]:
        ends = [[weight * end / self._whole for end in reward_range(item)] for _, weight, item in self.items]
        return sum(map(min, ends)), sum(map(max, ends))

    @property
    def _whole(self) -> float:
        return math.fsum(max(weight, 0) for _, weight, _ in self.items)

    def describe(self) -> dict[str, Any]:
        return {"rubric": [{"name": name, "weight": weight, **describe(item)} for name, weight, item in self.items]}

    async def score(self, attempt: Attempt) -> Score:
        weighted: list[float] = []
        metrics: dict[str, float] = {}
        artifacts: dict[str, str] = {}
        log = ""
        turns, tokens = Counter[int](), dict[int, list[float]]()
        beyond = Counter[str]()  # What a policy's own rewards add to the items' common ones.
        # The items that need the agent's servers go first, since the others end them.
        for name, weight, verifier in sorted(self.items, key=lambda item: not _needs_servers(item[2])):
            attempt.transcript.note(f"[{name}, with weight {weight:g}]")
            try:
                score = await verifier.score(attempt)
            except VerifierError as error:
                error.kept = dataclasses.replace(error.kept, log=log + error.kept.log)
                raise
            share = weight / self._whole
            weighted.append(weight * score.reward)
            beyond.update({policy: share * (own - score.reward) for policy, own in score.policy_rewards.items()})
            turns.update({turn: share * value for turn, value in score.turn_rewards.items()})
            for turn, values in score.token_rewards.items():
                earlier = tokens.get(turn, [0.0] * len(values))
                tokens[turn] = [old + share * new for old, new in zip(earlier, values, strict=False)]
            metrics |= {**score.metrics, name: score.total}
            artifacts |= score.artifacts
            log += f"{name}: {score.total:g}\n{score.log}\n"
        reward = math.fsum(weighted) / self._whole  # Divided once, so that passing every item gives exactly 1.
        own_rewards = {policy: reward + more for policy, more in beyond.items()}
        return Score(reward, metrics, log, dict(turns), tokens, artifacts=artifacts, policy_rewards=own_rewards)


def leaves(verifier: Verifier | None) -> list[Verifier]:
    """The verifier itself, or all the items of a rubric."""
    if isinstance(verifier, Rubric):
        return [leaf for _, _, item in verifier.items for leaf in leaves(item)]
    return [] if verifier is None else [verifier]


def needs_sandbox(verifier: Verifier | None) -> bool:
    return any(
        isinstance(leaf, CommandVerifier) or (isinstance(leaf, FunctionVerifier) and leaf.files)
        for leaf in leaves(verifier)
    )


def _needs_servers(verifier: Verifier) -> bool:
    return any(isinstance(leaf, CommandVerifier | FunctionVerifier) and leaf.rules.live for leaf in leaves(verifier))


def describe(verifier: Verifier) -> dict[str, Any]:
    """For `longrein tasks show`."""
    return dict(verifier.describe()) if hasattr(verifier, "describe") else {"class": type(verifier).__qualname__}


def reward_range(verifier: object) -> tuple[float, float]:
    """The lowest and the highest reward that a verifier or an environment is known to give."""
    return getattr(verifier, "reward_range", (0.0, 1.0))


def source_files(verifier: Verifier | None) -> list[Path]:
    """The Python files on this machine that hold its code."""
    code = [leaf.function if isinstance(leaf, FunctionVerifier) else type(leaf) for leaf in leaves(verifier)]
    files = [getattr(inspect.getmodule(item), "__file__", None) for item in code]
    return [Path(file) for file in files if file]
