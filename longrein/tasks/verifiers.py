"""A verifier's table, which picks a shell command, a Python function, a judge, or a weighted rubric of those."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from longrein.config.base import CommandLine, Config, MayHoldKeys, NamesFile, Timeout, config_folder
from longrein.config.plugins import anchored, load_attribute
from longrein.engines.clients.hosted import require_litellm
from longrein.sandboxes.sandbox import argument_problem
from longrein.tasks.command_verifier import CommandVerifier
from longrein.tasks.function_verifier import FunctionVerifier, rewards_seen_from
from longrein.tasks.judge import JudgeVerifier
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
    """How an attempt is scored. Give exactly one of `command`, `function`, `criterion` and `rubric`.

    A string in place of the table is a `command`. Commands and functions grade in a clean sandbox that gets only the
    agent's work. The items of a rubric take its `judge`, `timeout`, `paths`, `keep`, `live` and `in_place`.
    """

    command: CommandLine[str | None] = Field(None, pattern=r"\S")
    """A shell command. The reward is 1 if each of its lines exits with 0, and otherwise 0."""
    function: NamesFile[str | None] = None
    """A Python function, as "file.py:name" or "module:name".

    It gets an `Attempt`, and returns a number or a `Score`.
    """
    criterion: str | None = Field(None, pattern=r"\S")
    """A question for the `judge`, which reads the conversation and gives a score from 0 to 1."""
    rubric: list["VerifierConfig"] | None = Field(None, min_length=1)
    """A list of verifiers. The reward is their weighted sum, over the sum of the positive weights."""
    judge: str | None = None
    """The litellm model that answers a `criterion`."""
    files: MayHoldKeys[Files] = {}
    """Files to write for the command or the function, by path, once the agent has finished."""
    timeout: Timeout[PositiveFloat | None] = None
    """The seconds that the verifier may take. By default, those of the rubric around it, or 300."""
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
    """The name of the metric that holds this item's score, in a rubric."""
    weight: float = 1.0
    """This item's weight in a rubric. A negative one makes it a penalty."""

    @model_validator(mode="before")
    @classmethod
    def _command_alone(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str) else value

    @field_validator("command")
    @classmethod
    def _fits_an_argument(cls, command: str | None) -> str | None:
        if command is None:
            return None
        problem = argument_problem(command)
        if problem:
            raise ValueError(f'it {problem}. Put a script in "files", and run that')
        return command.replace("\r\n", "\n")  # A cell that was typed on Windows has line ends that no shell takes.

    @field_validator("function")
    @classmethod
    def _anchor(cls, name: str | None, info: ValidationInfo) -> str | None:
        return name and anchored(name, config_folder(info))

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

    def build(self, rubric: "VerifierConfig | None" = None) -> Verifier:
        """Make the verifier. If it is an item of a `rubric`, that one's settings hold where it has none."""
        if rubric is None:
            return self._build()
        inherited = {key: getattr(rubric, key) for key in _INHERITED if key not in self.model_fields_set}
        return self.model_copy(update=inherited)._build()

    def _build(self) -> Verifier:
        if self.rubric:
            items = [
                RubricItem(name=item.name or f"item_{number}", weight=item.weight, verifier=item.build(self))
                for number, item in enumerate(self.rubric, 1)
            ]
            return Rubric(items)

        timeout = self.timeout or _DEFAULT_SECONDS
        rules = _work_rules(paths=self.paths, keep=self.keep, live=self.live, in_place=self.in_place)
        if self.command is not None:
            return CommandVerifier(self.command, self.files, timeout=timeout, rules=rules, is_penalty=self.weight < 0)
        if self.function is not None:
            function = load_attribute(self.function)
            if not callable(function):
                raise LongreinError(f"{self.function} is not a function.")
            return FunctionVerifier(
                self.function,
                function,
                timeout=timeout,
                rules=rules,
                lowest=self.lowest,
                files=self.files,
                seen=rewards_seen_from(self.function),
            )
        if self.judge is None:
            raise LongreinError('a "criterion" needs a "judge", which is a litellm model\'s name.')
        require_litellm(self.judge)
        return JudgeVerifier(model=self.judge, criterion=str(self.criterion), timeout=timeout)


_work_rules = functools.cache(WorkRules)  # A million rows then share one.


@dataclass(frozen=True, kw_only=True)
class RubricItem:
    """One of a rubric's verifiers."""

    name: str
    """The name of the metric that holds its score."""
    weight: float
    verifier: Verifier


@dataclass(frozen=True)
class Rubric:
    """A verifier whose score is the weighted sum of its items', over the sum of the positive weights.

    An item with a negative weight is therefore a penalty.
    """

    items: Sequence[RubricItem]

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and the highest reward that its items can add up to."""
        lowest = 0.0
        highest = 0.0
        for item in self.items:
            ends = [item.weight * end / self._positive_weight for end in reward_range(item.verifier)]
            lowest += min(ends)
            highest += max(ends)
        return lowest, highest

    @property
    def _positive_weight(self) -> float:
        return math.fsum(max(item.weight, 0) for item in self.items)

    def describe(self) -> dict[str, Any]:
        """Return what `longrein tasks show` prints."""
        return {
            "rubric": [{"name": item.name, "weight": item.weight, **describe(item.verifier)} for item in self.items]
        }

    async def score(self, attempt: Attempt) -> Score:
        """Score each item, and combine the scores by their weights."""
        scored: list[tuple[RubricItem, Score]] = []
        log = ""
        # The items that need the agent's servers go first, since the others end them.
        for item in sorted(self.items, key=lambda item: not _needs_servers(item.verifier)):
            attempt.transcript.note(f"[{item.name}, with weight {item.weight:g}]")
            try:
                score = await item.verifier.score(attempt)
            except VerifierError as error:
                error.kept = dataclasses.replace(error.kept, log=log + error.kept.log)
                raise
            scored.append((item, score))
            log += f"{item.name}: {score.total:g}\n{score.log}\n"
        return self._combined(scored, log)

    def _combined(self, scored: Sequence[tuple[RubricItem, Score]], log: str) -> Score:
        # It is divided once, so that passing every item gives exactly 1.
        reward = math.fsum(item.weight * score.reward for item, score in scored) / self._positive_weight
        metrics: dict[str, float] = {}
        artifacts: dict[str, str] = {}
        turn_rewards: dict[int, float] = {}
        token_rewards: dict[int, list[float]] = {}
        policy_extras: dict[str, float] = {}  # What a policy's own rewards add to the items' common ones.
        for item, score in scored:
            share = item.weight / self._positive_weight
            for policy, policy_reward in score.policy_rewards.items():
                policy_extras[policy] = policy_extras.get(policy, 0.0) + share * (policy_reward - score.reward)
            for turn, value in score.turn_rewards.items():
                turn_rewards[turn] = turn_rewards.get(turn, 0.0) + share * value
            for turn, values in score.token_rewards.items():
                earlier = token_rewards.get(turn, [0.0] * len(values))
                token_rewards[turn] = [old + share * new for old, new in zip(earlier, values, strict=False)]
            metrics |= {**score.metrics, item.name: score.total}
            artifacts |= score.artifacts
        return Score(
            reward=reward,
            metrics=metrics,
            log=log,
            turn_rewards=turn_rewards,
            token_rewards=token_rewards,
            artifacts=artifacts,
            policy_rewards={policy: reward + extra for policy, extra in policy_extras.items()},
        )


def leaves(verifier: Verifier | None) -> list[Verifier]:
    """Return the verifier itself, or all the verifiers in a rubric and in the rubrics inside it."""
    if isinstance(verifier, Rubric):
        return [leaf for item in verifier.items for leaf in leaves(item.verifier)]
    return [] if verifier is None else [verifier]


def needs_sandbox(verifier: Verifier | None) -> bool:
    """Return whether a verifier can only score an attempt that has a sandbox."""
    return any(
        isinstance(leaf, CommandVerifier) or (isinstance(leaf, FunctionVerifier) and leaf.files)
        for leaf in leaves(verifier)
    )


def _needs_servers(verifier: Verifier) -> bool:
    return any(isinstance(leaf, CommandVerifier | FunctionVerifier) and leaf.rules.live for leaf in leaves(verifier))


def describe(verifier: Verifier) -> dict[str, Any]:
    """Return the JSON object that `longrein tasks show` prints for a verifier."""
    return dict(verifier.describe()) if hasattr(verifier, "describe") else {"class": type(verifier).__qualname__}


def reward_range(verifier: object) -> tuple[float, float]:
    """Return the lowest and the highest reward that a verifier or an environment is known to give."""
    return getattr(verifier, "reward_range", (0.0, 1.0))


def source_files(verifier: Verifier | None) -> list[Path]:
    """Return the Python files on this machine that hold a verifier's code."""
    code = [leaf.function if isinstance(leaf, FunctionVerifier) else type(leaf) for leaf in leaves(verifier)]
    files = [getattr(inspect.getmodule(item), "__file__", None) for item in code]
    return [Path(file) for file in files if file]
