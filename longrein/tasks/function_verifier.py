"""A Python function as a verifier."""

import asyncio
import dataclasses
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from longrein.runtime.threads import in_own_thread
from longrein.sandboxes.sandbox import SandboxError
from longrein.tasks.scores import NotAScore, as_score
from longrein.tasks.task import Attempt, Score, VerifierError
from longrein.tasks.work import WorkRules, grading_sandbox
from longrein.types.errors import LongreinError

_DATA_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, RecursionError),
    *(SyntaxError, NameError, SystemExit, SandboxError, NotAScore),
)
"""What code raises on an answer that it cannot read or run, as against a service or a package that is missing."""


class RewardsSeen:
    """The number and the range of the rewards that a function has returned so far in this process."""

    def __init__(self) -> None:
        """Start with the range that a verifier is taken to have."""
        self.count = 0
        self.lowest = 0.0
        self.highest = 1.0

    def add(self, score: Score) -> None:
        """Take in a score's rewards."""
        rewards = [score.total, *score.policy_rewards.values()]
        self.count += 1
        self.lowest = min(self.lowest, *rewards)
        self.highest = max(self.highest, *rewards)


@functools.cache
def rewards_seen_from(name: str) -> RewardsSeen:
    """Return the one record that all the tasks which name this function share."""
    return RewardsSeen()


@dataclass(frozen=True)
class FunctionVerifier:
    """A verifier that calls `function(attempt)` on the host. That may be async, and returns a number or a `Score`."""

    name: str
    function: Callable[[Attempt], Any]
    timeout: float
    _: KW_ONLY
    rules: WorkRules = WorkRules()  # noqa: RUF009  # It is frozen.
    lowest: float = 0.0
    files: Mapping[str, str] = field(default_factory=dict)
    seen: RewardsSeen = field(default_factory=RewardsSeen, compare=False, repr=False)

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and the highest reward, as far as the function has shown them."""
        return min(self.lowest, self.seen.lowest), self.seen.highest

    def describe(self) -> dict[str, Any]:
        """Return what `longrein tasks show` prints."""
        return {"function": self.name, "files": sorted(self.files), "timeout": self.timeout, **self.rules.describe()}

    async def score(self, attempt: Attempt) -> Score:
        """Call the function, with the agent's work in a sandbox if it had one."""
        if attempt.sandbox is None:
            return await self._call(attempt)
        async with grading_sandbox(attempt, self.rules, verifier_files=self.files) as work:
            await work.sandbox.write(self.files)
            score = await self._call(dataclasses.replace(attempt, sandbox=work.sandbox))
        return dataclasses.replace(score, log=score.log + work.note)

    async def _call(self, attempt: Attempt) -> Score:
        attempt.transcript.note(f"Called the function {self.name}.")
        try:
            score = as_score(await self._result_in_time(attempt), "it")
        except _DATA_ERRORS as error:
            raise UnreadableAnswer(self, error) from error
        except LongreinError:
            raise
        except Exception as error:  # The function is the user's, and can raise anything.
            message = f"The verifier {self.name} failed: {error!r}"
            raise VerifierError(message, kept=Score(log=traceback.format_exc())) from error
        self.seen.add(score)
        attempt.transcript.note(f"It returned {score.total:g}.")
        return score

    async def _result_in_time(self, attempt: Attempt) -> Any:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.timeout
        async with asyncio.timeout_at(deadline):
            result = await in_own_thread(lambda: self.function(attempt))
            if inspect.isawaitable(result):
                result = await result
                # A coroutine that blocks cannot be interrupted, and no timer fires until it has returned.
                if loop.time() > deadline:
                    raise TimeoutError
        return result


class UnreadableAnswer(VerifierError):
    """The error of a function that raised what code raises on an answer which it cannot read or run.

    Many functions raise on any answer that they cannot parse, and so also on the control's, which is empty. The agent
    is still the cause if the function has worked before, or if its error differs with the answer.
    """

    def __init__(self, verifier: FunctionVerifier, error: BaseException) -> None:
        cause = str(error) if isinstance(error, LongreinError) else repr(error)
        message = re.sub(r" at 0x\w+", "", f"The verifier {verifier.name} failed: {cause:.500}")
        # A service that is down can also answer with what cannot be parsed, but a file stays missing.
        is_missing_file = isinstance(error, SandboxError)
        super().__init__(message, transient=not is_missing_file, kept=Score(log=traceback.format_exc()))
        self._seen = verifier.seen
        self._is_missing_file = is_missing_file
        self._parser_complaint = None
        if isinstance(error, ValueError | SyntaxError):
            # JSON's message has only the place, and its `doc` has the text that it refused.
            self._parser_complaint = (message, getattr(error, "doc", None))

    def is_about_the_answer(self, control_failure: VerifierError) -> bool:
        """Return whether the answer is to blame, although the function could not read the control's either."""
        if not isinstance(control_failure, UnreadableAnswer):
            return False
        has_worked = self._seen.count > 0
        quotes_the_answer = self._parser_complaint not in (None, control_failure._parser_complaint)
        return self._is_missing_file or has_worked or quotes_the_answer
