"""Grading the final answer to a maths problem against a row's ground truth, with math-verify.

A reply such as 9^{9^{9^9}} can keep sympy busy for ever, inside one call that no signal handler interrupts. So the
comparison runs in worker processes, which the kernel ends when one answer has used its CPU time.
"""

import json
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from longrein.data.columns import structured
from longrein.runtime.threads import in_own_thread
from longrein.tasks.task import Attempt, Score, VerifierError
from longrein.types.errors import Fault, LongreinError

CPU_SECONDS = 10
"""The CPU time that one answer gets. It is not wall time, so that a busy machine changes no score."""
WORKER_SCRIPT = Path(__file__).with_name("maths_worker.py")
REWARD_COLUMNS = ("reward_model", "reward_spec")
"""Where verl and SkyRL keep the ground truth."""


def ground_truth_in(columns: Mapping[str, Any]) -> Any:
    """Return a row's ground truth, wherever verl or SkyRL would keep it, or None if it has none."""
    for name in REWARD_COLUMNS:
        reward = columns.get(name)
        if isinstance(reward, dict) and reward.get("ground_truth") is not None:
            return reward["ground_truth"]
    return columns.get("ground_truth")


def as_latex(ground_truth: Any) -> str:
    """Return a ground truth as one formula, or raise `LongreinError`. Some sets keep it in a list, or a list's JSON."""
    answer = ground_truth
    if isinstance(answer, str) and answer.startswith(('["', "['", '{"', "{'")):
        answer = structured(answer)
    if isinstance(answer, list) and len(answer) == 1:
        [answer] = answer
    if isinstance(answer, int | float) and not isinstance(answer, bool) and Decimal(answer).is_finite():
        return format(Decimal(repr(answer)), "f")
    if not (isinstance(answer, str) and answer.strip()):
        raise LongreinError(f"its ground truth, {ground_truth!r:.60}, is not one number or formula")
    return answer.strip()


async def math_answer(attempt: Attempt) -> Score:
    """Give 1 if the final answer of the last reply equals the task's ground truth, and otherwise 0.

    It is a verifier function: name it as `function = "longrein:math_answer"`, or await it in one of your own.
    """
    try:
        expected = as_latex(ground_truth_in(attempt.task.metadata))
    except LongreinError as error:
        raise Fault(f"The maths grader cannot score {attempt.task.id}: {error}.") from error
    reply = attempt.replies[-1] if attempt.replies else ""
    attempt.transcript.note("Compared the final answer of the last reply with the ground truth.")
    verdict = await in_own_thread(lambda: _compare(expected, reply or ""))
    return Score(float(verdict["right"]), log=f"Expected: {expected}\nAnswered: {verdict['answer'] or '(nothing)'}")


@dataclass(frozen=True)
class MathVerifier:
    """The verifier of the rows that have a ground truth and name no other. It calls `math_answer`."""

    async def score(self, attempt: Attempt) -> Score:
        """Score the attempt with `math_answer`."""
        return await math_answer(attempt)

    def describe(self) -> dict[str, Any]:
        """Return what `longrein tasks show` prints."""
        return {"grader": "math-verify", "timeout": CPU_SECONDS}


class _MathWorker:
    """One process that compares answers. It starts on first use, and ends when ours closes the pipe."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def compare(self, expected: str, reply: str) -> dict[str, Any]:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", str(WORKER_SCRIPT)]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps([expected, reply, CPU_SECONDS]).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        if line:
            return dict(json.loads(line))
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            raise VerifierError(f"The answer took more than {CPU_SECONDS} s of CPU to compare.", transient=False)
        if process.returncode == -signal.SIGKILL:
            raise Fault("The maths grader was killed (out of memory?).")
        raise VerifierError(f"The maths grader ended with code {process.returncode}.")


_idle_workers = queue.LifoQueue[_MathWorker]()
for _ in range(min(8, os.cpu_count() or 1)):
    _idle_workers.put(_MathWorker())


def _compare(expected: str, reply: str) -> dict[str, Any]:
    worker = _idle_workers.get()
    try:
        return worker.compare(expected, reply)
    finally:
        _idle_workers.put(worker)
