"""Grading a KernelBench answer, and finding out beforehand whether its reference can be measured."""

import asyncio
import dataclasses
import json
import math
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from longrein.sandboxes.sandbox import CommandResult, Sandbox, as_fault
from longrein.tasks.task import Attempt, Score, VerifierError
from longrein.types.errors import Fault

ANSWER_FILE = "answer.py"
MOST_SPEEDUP = 10
_FAST_P = (0, 0.5, 1, 2)
_TRIALS_SHARE = 0.1
"""The share of the time-out that may go on further trials while the speed-up is not steady."""
_KILLED = 137
_MIB = 2**20
_TORCH_BYTES = 384 * _MIB
"""The least that the judge and its two workers take before they hold a tensor."""
_SCRIPTS = Path(__file__).with_name("scripts")
_PACKAGE = "longrein_kernels"
_TIMING = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What `scripts/kernel_survey.py` finds out about a problem. Sizes are in bytes."""

    weights: int
    inputs: int
    outputs: int
    forward: int
    """The most that `forward` allocates at one time, its outputs included."""
    is_random: bool
    """Whether `forward` may draw random numbers."""
    gpu: int | None = None
    """The memory of the GPU, if the problem is to run on one."""

    @property
    def tensors(self) -> int:
        """The peak of all tensors. The judge and both workers hold the inputs, and one worker its outputs too."""
        return 2 * self.weights + 3 * self.inputs + self.outputs + self.forward

    @property
    def host(self) -> int:
        """The least host memory that grading needs."""
        if self.gpu is None:
            return _TORCH_BYTES + self.tensors
        return _TORCH_BYTES + self.weights  # A model is built on the host, and then moved.


@dataclass(kw_only=True)
class _ReferenceState:
    """What this process has learned of a reference so far."""

    survey: Survey | None = None
    is_checked: bool = False
    is_reproducible: bool = False
    checking: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


@dataclass(frozen=True, kw_only=True)
class KernelVerifier:
    """The verifier of a KernelBench problem.

    It runs `scripts/kernel_judge.py` on the agent's answer.py in a fresh sandbox. A correct answer scores 1 and a bonus
    for its speed-up, and any other 0.
    """

    reference: str
    python: str
    device: str
    trials: int
    speed_weight: float
    timeout: float

    @cached_property
    def _state(self) -> _ReferenceState:
        """What is known of the reference. It is not a field, since the fields say which task this is."""
        return _ReferenceState()

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and the highest reward."""
        return 0.0, 1 + self.speed_weight * MOST_SPEEDUP

    @property
    def copy_of_reference(self) -> str:
        """An answer that is the reference itself."""
        return f"{self.reference}\n\nModelNew = Model\n"

    @property
    def _judge_command(self) -> str:
        return f"{self.python} -m {_PACKAGE}.kernel_judge"

    def describe(self) -> dict[str, Any]:
        """Return what `longrein tasks show` prints."""
        return {
            "kind": "kernelbench",
            "command": self._judge_command,
            "timeout": self.timeout,
            "device": self.device,
            "trials": self.trials,
            "reward": f"1 + {self.speed_weight:g} * min(speedup, {MOST_SPEEDUP}) if {ANSWER_FILE} is correct, else 0",
        }

    async def check_reference(self, sandbox: Sandbox) -> None:
        """Raise `Fault` if no answer could be graded. It is the task's set-up, so no agent's time is wasted."""
        async with self._state.checking:
            if self._state.is_checked:
                return
            if self._state.survey is None:
                self._state.survey = await self._take_survey(sandbox)
            if self._needs_trial_run(_memory_limit(sandbox)):
                await self._try_copy(sandbox)
            self._state.is_checked = True

    async def score(self, attempt: Attempt) -> Score:
        """Check and time the agent's answer."""
        assert attempt.sandbox is not None
        attempt.transcript.note(f"Took {ANSWER_FILE} from the agent's sandbox.")
        files = await attempt.sandbox.collect([ANSWER_FILE])
        await attempt.sandbox.end_processes()  # They could slow the reference down.
        answer = files.get(ANSWER_FILE, b"").decode("utf-8-sig", errors="replace")
        failed = Score(0, _metrics(0), artifacts={ANSWER_FILE: answer})
        if not answer:
            return dataclasses.replace(failed, log=f"There is no {ANSWER_FILE}.")
        # One at a time, or each would be timed against the others.
        async with _TIMING.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            async with attempt.fresh_sandbox() as sandbox:
                result = await self._judge(sandbox, answer, self.trials)
                attempt.transcript.note_command(self._judge_command, result)
                verdict = self._verdict_in(result, sandbox, kept=failed)
            if verdict.get("differs") and not self._state.is_reproducible:
                async with attempt.fresh_sandbox() as sandbox:
                    await self._try_copy(sandbox)
        if "problem" in verdict:
            return dataclasses.replace(failed, log=verdict["problem"])
        self._state.is_reproducible = True
        speedup = verdict["speedup"]
        reward = 1 + self.speed_weight * min(speedup, MOST_SPEEDUP)
        return Score(reward, _metrics(speedup), json.dumps(verdict), artifacts={ANSWER_FILE: answer})

    async def _take_survey(self, sandbox: Sandbox) -> Survey | None:
        """Run the survey. Returns None if the problem cannot run on tensors without values, or at all."""
        result = await self._run_script(sandbox, "kernel_survey", {})
        return Survey(**_last_line(result)) if result.succeeded else None

    def _needs_trial_run(self, limit: int) -> bool:
        """Return whether only a run can tell if the reference can be measured. Raises `Fault` if it cannot fit."""
        survey = self._state.survey
        if survey is None:
            return True
        if survey.gpu is not None and survey.tensors > survey.gpu:
            raise Fault(
                f"Grading this problem needs at least {_gib(survey.tensors)} of GPU memory, and the GPU has "
                f"{_gib(survey.gpu)}. Leave it out with tasks.exclude."
            )
        if survey.host > limit:
            raise Fault(self._memory_advice(limit))
        return survey.is_random or 2 * survey.host > limit  # The survey does not see an operation's own buffers.

    async def _try_copy(self, sandbox: Sandbox) -> None:
        """Raises `Fault` unless a copy of the reference is a correct answer."""
        try:
            verdict = self._verdict_in(await self._judge(sandbox, self.copy_of_reference, trials=0), sandbox)
        except VerifierError as error:
            raise Fault(f"This problem cannot be measured. {error}") from error
        if verdict.get("differs"):
            raise Fault(
                "This problem cannot be measured: the reference is not deterministic. Two copies of it give different "
                "outputs for the same inputs, as with dropout, so no answer could be correct. Leave it out with "
                "tasks.exclude."
            )
        if "problem" in verdict:
            raise Fault(f"This problem cannot be measured, as a copy of its reference fails. {verdict['problem']}")
        self._state.is_reproducible = True

    async def _judge(self, sandbox: Sandbox, answer: str, trials: int) -> CommandResult:
        job = {"answer": answer, "trials": trials, "trial_seconds": _TRIALS_SHARE * self.timeout}
        return await self._run_script(sandbox, "kernel_judge", job)

    def _verdict_in(self, result: CommandResult, sandbox: Sandbox, kept: Score | None = None) -> dict[str, Any]:
        """Raises `VerifierError` if the judge did not get as far as a verdict."""
        if result.succeeded:
            return _last_line(result)
        if result.limit == "time":
            cause = f"Grading took more than tasks.timeout, {self.timeout:g} s."
        elif result.limit == "memory":
            cause = f"Grading ran out of memory. {self._memory_advice(_memory_limit(sandbox))}"
        elif result.exit_code == _KILLED:
            cause = f"Grading was killed, as when memory runs out. {self._memory_advice(_memory_limit(sandbox))}"
        else:
            cause = _cause_first(result.output)
        raise VerifierError(cause, transient=result.limit is None, kept=kept)

    async def _run_script(self, sandbox: Sandbox, script: str, job: dict[str, Any]) -> CommandResult:
        """Run a script of `scripts/`, and leave nothing behind, as an agent may get this sandbox next."""
        folder = "/tmp/judge"
        files = {f"{folder}/{_PACKAGE}/{path.name}": path.read_bytes() for path in _SCRIPTS.glob("kernel_*.py")}
        with as_fault("The judge cannot be put in its sandbox"):
            await sandbox.clear([folder])
            await sandbox.write(files)
        shell = f'cd {folder} && TMPDIR={folder} "$@"; code=$?; rm -rf {folder}; exit $code'
        command = ["sh", "-c", shell, "sh", self.python, "-m", f"{_PACKAGE}.{script}"]
        stdin = json.dumps({"reference": self.reference, "device": self.device, **job})
        return await sandbox.run(command, stdin=stdin, timeout=self.timeout, user="root")

    def _memory_advice(self, limit: int) -> str:
        setting = f"sandbox.memory_mb is {limit // _MIB}"
        survey = self._state.survey
        if survey is None:
            return f"{setting}. Raise it, or leave the problem out with tasks.exclude."
        enough_mb = math.ceil(1.5 * max(survey.host, limit) / 2**30) * 1024
        return (
            f"This problem needs at least {_gib(survey.host)} of memory to be graded, and {setting}. "
            f"Set it to {enough_mb}, or leave the problem out with tasks.exclude."
        )


def _metrics(speedup: float) -> dict[str, float]:
    """Return KernelBench's fast_p metrics. A speed-up of 0 stands for an answer that is not correct."""
    metrics = {f"fast_{p:g}": float(speedup > p) for p in _FAST_P}
    if speedup:
        metrics["speedup"] = speedup
    return metrics


def _memory_limit(sandbox: Sandbox) -> int:
    assert sandbox.spec.memory_mb is not None
    return sandbox.spec.memory_mb * _MIB


def _last_line(result: CommandResult) -> dict[str, Any]:
    """Return the JSON in a script's last line. The problem's own code may have printed before it."""
    return dict(json.loads(result.stdout.splitlines()[-1]))


def _cause_first(output: str) -> str:
    """Move a script's last line, which is the cause, to the front, as reports show a message's first line."""
    details, _, cause = output.strip().rpartition("\n")
    return f"{cause}\n{details[-4000:]}".strip()


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
