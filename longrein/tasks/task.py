"""A task, and what its verifier gets to see."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from longrein.sandboxes.base import Sandboxes
from longrein.sandboxes.sandbox import CommandResult, Sandbox
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.transcript import Transcript
from longrein.types.errors import Fault, LongreinError
from longrein.types.turns import DEFAULT_POLICY


@dataclass(frozen=True)
class Score:
    """The episode's reward is the sum of `reward` and of the rewards that are placed on turns and tokens."""

    reward: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    log: str = ""
    turn_rewards: Mapping[int, float] = field(default_factory=dict)
    token_rewards: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """By turn, one for each of its tokens."""
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """Texts to keep with the episode's logs, such as a patch."""
    policy_rewards: Mapping[str, float] = field(default_factory=dict)
    """For these policies, in place of `reward`. Each gets only those placed rewards that are on its own turns."""

    @property
    def total(self) -> float:
        return self.reward + sum(self.turn_rewards.values()) + sum(map(sum, self.token_rewards.values()))

    def placed_on(self, turns: Sequence[int]) -> float:
        return sum(self.turn_rewards.get(turn, 0) + sum(self.token_rewards.get(turn, ())) for turn in turns)


@dataclass(frozen=True)
class TurnRecord:
    messages: list[dict[str, Any]]
    """The request and then the reply, as chat completions spell them."""
    tokens: list[str]
    """The text of each token that was sampled."""


@dataclass(frozen=True)
class Attempt:
    """An episode whose harness has exited and whose key is revoked."""

    task: "Task"
    sandbox: Sandbox | None
    """None if the harness is a function."""
    harness: CommandResult
    """What a function returned is its `stdout`."""
    replies: tuple[str, ...] = ()
    """The text of each reply that the harness got, side calls aside."""
    turns: tuple[int, ...] = ()
    """The number of each of those replies' turns."""
    _read_turn: Callable[[int], Awaitable[TurnRecord]] | None = None
    sandboxes: Sandboxes | None = None
    """The provider that the agent's sandbox came from."""
    policies: tuple[str, ...] = ()
    """Which policy gave each of the replies."""
    is_scripted: bool = False
    """Whether a script stood in for the agent, as in `longrein tasks check`."""
    transcript: Transcript = field(default_factory=Transcript, compare=False, repr=False)
    """Where a verifier notes what it runs or asks, for whoever looks at the episode."""

    @classmethod
    def scripted(
        cls,
        task: "Task",
        sandbox: Sandbox | None,
        harness: CommandResult,
        reply: str,
        sandboxes: Sandboxes | None = None,
    ) -> "Attempt":
        """An attempt with no model. It has one turn, in which `reply` answers the prompt as one token."""

        async def read_turn(number: int) -> TurnRecord:
            return TurnRecord([*task.chat(), {"role": "assistant", "content": reply}], [reply])

        return cls(task, sandbox, harness, (reply,), (0,), read_turn, sandboxes, (DEFAULT_POLICY,), is_scripted=True)

    async def turn(self, number: int) -> TurnRecord:
        if self._read_turn is None:
            raise Fault("The verifier reads the model's turns, and this attempt had no model.")
        return await self._read_turn(number)

    @asynccontextmanager
    async def fresh_sandbox(self) -> AsyncIterator[Sandbox]:
        """One that the agent has never touched, of the task's `verifier_sandbox` or else like the agent's."""
        if self.sandboxes is None:
            raise Fault("The verifier needs a sandbox, and a harness that is a function has none.")
        async with self.sandboxes.open(self.task.verifier_sandbox or self.task.sandbox) as sandbox:
            await sandbox.enter_phase("verifier")
            yield sandbox


class VerifierError(LongreinError):
    """A verifier gave no verdict, and the agent may be the cause. `tasks/grading.py` finds out whether it is.

    `transient` says that the same work might get a verdict on a second try, as after an outage. A time-out or a patch
    that does not compile is not transient. `kept` has the metrics, log and artifacts to keep with the episode.
    """

    def __init__(self, message: str, *, transient: bool = True, kept: Score | None = None) -> None:
        super().__init__(message)
        self.transient = transient
        self.kept = kept or Score()

    def is_about_the_answer(self, control_failure: "VerifierError") -> bool:
        """Whether the agent is the cause, although the verifier also breaks when nothing was done."""
        return False


class Verifier(Protocol):
    """It may also have `describe()`, whose JSON object `longrein tasks show` prints, and `reward_range`, a pair of
    its lowest and highest reward, which is (0, 1) by default."""

    async def score(self, attempt: Attempt) -> Score:
        """Raises `VerifierError` if it has no verdict, or `Fault` if that cannot be the agent's doing."""


@dataclass(frozen=True)
class Solution:
    """A script that stands in for an agent: a task's reference solution, or a cheat that must not pass."""

    command: str = "true"
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    reply: str = ""
    """What it says, for a verifier that reads the model's replies."""


@dataclass(frozen=True)
class Task:
    id: str
    prompt: str
    verifier: Verifier | None = None
    """Without one, the harness is a function that returns the reward."""
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """Put in the sandbox before the harness starts."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    sandbox: SandboxSpec = field(default_factory=SandboxSpec)
    verifier_sandbox: SandboxSpec | None = None
    setup: Callable[[Sandbox], Awaitable[None]] | None = None
    """Runs before the harness, after the files are in."""
    timeout: float | None = None
    """The agent's, in place of `rollout.timeout`."""
    solution: Solution | None = None
    env: Callable[[], Any] | None = None
    """Makes the text environment that the built-in agent plays."""
    source: int = 0
    """Which source of a mix it is from."""
    weight: float = 1.0
    """That source's."""
    source_name: str = ""
    """The name under which its figures are reported."""
    messages: Sequence[Mapping[str, Any]] = ()
    """The prompt as chat messages, if its row gave it so. `prompt` is then the same as one text."""
    benchmark: str | None = None
    """Such as "swebench". A harness that has its own settings for that benchmark uses them."""
    cheats: Mapping[str, Solution] | None = None
    """By name, the cheats that `longrein tasks check` tries on this task besides those that it tries on all."""

    def chat(self) -> list[dict[str, Any]]:
        """The prompt as chat messages."""
        return [dict(message) for message in self.messages] or [{"role": "user", "content": self.prompt}]
