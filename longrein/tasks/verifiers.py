"""The two plain ways to score an episode: a shell command, or a Python function."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from longrein.core.errors import Fault, LongreinError
from longrein.tasks.task import Attempt, Score


@dataclass(frozen=True)
class CommandVerifier:
    """1 if the command exits with 0 in the agent's sandbox, and otherwise 0."""

    command: str
    files: Mapping[str, str]
    timeout: float

    async def score(self, attempt: Attempt) -> Score:
        assert attempt.sandbox is not None
        await attempt.sandbox.write(self.files)
        result = await attempt.sandbox.run(["/bin/sh", "-c", self.command], timeout=self.timeout)
        log = result.stdout + result.stderr + (f"\n[ended by its {result.limit} limit]" if result.limit else "")
        return Score(float(result.exit_code == 0 and result.limit is None), log=log)


@dataclass(frozen=True)
class FunctionVerifier:
    """Calls `function(attempt)` on the host. It may be async, and returns a number or a `Score`."""

    name: str
    function: Callable[[Attempt], Any]
    timeout: float

    async def score(self, attempt: Attempt) -> Score:
        try:
            async with asyncio.timeout(self.timeout):
                result = await asyncio.to_thread(self.function, attempt)
                result = await result if inspect.isawaitable(result) else result
        except LongreinError:
            raise
        except Exception as error:  # The function is the user's, and its bug must not become a reward.
            raise Fault(f"The verifier {self.name} failed: {error!r}") from error
        return as_score(result, f"The verifier {self.name}")


def as_score(result: Any, who: str) -> Score:
    score = result if isinstance(result, Score) else Score(result)
    for value in (score.reward, *score.metrics.values()):
        if not isinstance(value, Real) or not math.isfinite(value):
            raise Fault(f"{who} returned {value!r:.200}, which is not a finite number.")
    return Score(float(score.reward), {name: float(v) for name, v in score.metrics.items()}, score.log)
