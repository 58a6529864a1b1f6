"""Grading an agent's patch in a fresh sandbox, in the same way for every set."""

import asyncio
import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from longrein.sandboxes.sandbox import Sandbox, SandboxError, as_fault
from longrein.tasks.suites.swebench import repository
from longrein.tasks.suites.swebench.forgery import signs_of_forgery
from longrein.tasks.suites.swebench.instance import GradeReport, Instance
from longrein.tasks.suites.swebench.protection import Protection
from longrein.tasks.task import Attempt, Score, VerifierError
from longrein.tasks.transcript import Transcript

_SCRIPT = "/eval.sh"
_LOG = "/tmp/test_output.txt"
_KEPT_LOG_CHARACTERS = 32_000


@dataclass(frozen=True, kw_only=True)
class _TestRun:
    log: str
    report: GradeReport
    forgery_signs: set[str]


@dataclass(frozen=True, kw_only=True)
class SweVerifier:
    """The verifier of an instance.

    It takes the agent's changes as a patch, applies what is not protected in a fresh sandbox, and runs the tests there.
    The reward is 1 if the set's harness would say resolved, and else 0.
    """

    instance: Instance
    protection: Protection
    timeout: float
    _signs_of_gold: list[set[str]] = field(default_factory=list, repr=False, compare=False)
    """The signs of forgery that the gold patch shows, as one item once they have been needed."""

    def describe(self) -> dict[str, Any]:
        """Return what `longrein tasks show` prints."""
        expected = self.instance.expected
        return {
            "set": self.instance.set_name,
            "command": self.instance.test_command,
            "timeout": self.timeout,
            "fail_to_pass": list(expected.fail_to_pass),
            "pass_to_pass_count": len(expected.pass_to_pass),
            "test_files": list(self.instance.test_files),
        }

    async def score(self, attempt: Attempt) -> Score:
        """Grade the agent's patch."""
        assert attempt.sandbox is not None
        kept = Score(metrics={"empty_patch": 1.0, "fail_to_pass": 0.0, "forged_log": 0.0}, artifacts={"patch": ""})
        attempt.transcript.note("Took the agent's changes to the repository as a patch.")
        try:
            patch = await repository.take_patch(self.instance, attempt.sandbox)
        except SandboxError as error:
            raise VerifierError(f"The patch cannot be taken: {error}", transient=False, kept=kept) from error
        if not patch and not attempt.is_scripted:  # `tasks check` asks whether the tests pass as it is.
            return dataclasses.replace(kept, log="There is no patch.")

        async with attempt.fresh_sandbox() as sandbox:
            await repository.prepare_for_tests(self.instance, sandbox)
            try:
                graded = await repository.apply_patch(sandbox, patch, self.protection)
            except SandboxError as error:
                kept = _updated(kept, {"empty_patch": 0.0}, {"patch": patch.decode(errors="replace")})
                raise VerifierError(f"The patch does not apply: {error}", transient=False, kept=kept) from error
            kept = _updated(kept, {"empty_patch": float(not graded.text)}, {"patch": graded.text})
            if graded.left_out:
                kept = _updated(kept, {}, {"left_out": "\n".join(graded.left_out)})
            if not graded.text and not attempt.is_scripted:
                return dataclasses.replace(kept, log="The patch changes only protected files.")
            run = await self._run_tests(sandbox, kept, attempt.transcript)

        for kind, tests in run.report.tests_status.items():
            attempt.transcript.note(f"{kind}: {len(tests['success'])} passed, and {len(tests['failure'])} did not.")
        score = _with_report(kept, run)
        signs = run.forgery_signs
        if signs:
            signs = signs - await self._gold_signs(attempt, run)
        if signs:
            log = "\n".join(["The log is taken to be forged.", *sorted(signs), score.log])
            forged = _updated(score, {"fail_to_pass": 0.0, "forged_log": 1.0}, {})
            return dataclasses.replace(forged, reward=0.0, log=log)
        return score

    async def _run_tests(self, sandbox: Sandbox, kept: Score, transcript: Transcript) -> _TestRun:
        """Run the tests and read their log. Raises `VerifierError`, which carries `kept`, if they give no verdict."""
        with as_fault("The tests cannot be put in their sandbox"):
            await sandbox.write({_SCRIPT: self.instance.test_script, **self.instance.script_files}, user="root")
        try:
            result = await sandbox.run(
                ["bash", "-c", f"bash {_SCRIPT} > {_LOG} 2>&1"], timeout=self.timeout, user="root"
            )
            transcript.note_command(f"bash {_SCRIPT}  # It runs: {self.instance.test_command}", result)
            log = (await sandbox.read(_LOG)).decode(errors="replace")
        except SandboxError as error:
            raise VerifierError(f"The tests left no log to read: {error}", transient=False, kept=kept) from error
        kept = dataclasses.replace(kept, log=log[-_KEPT_LOG_CHARACTERS:])
        if result.limit:
            raise VerifierError(f"The tests were ended by their {result.limit} limit.", transient=False, kept=kept)
        try:
            report = await asyncio.to_thread(self.instance.expected.grade, log)
        except Exception as error:  # The sets' parsers raise all kinds of errors on lines that they do not expect.
            raise VerifierError(f"The tests' log cannot be parsed: {error!r}", transient=False, kept=kept) from error
        if report is None:
            problem = f"The log has no result for any of the expected tests. It ends with {_last_output(log)!r}."
            raise VerifierError(problem, transient=False, kept=kept)
        if not report.resolved:
            return _TestRun(log=log, report=report, forgery_signs=set())
        signs = await asyncio.to_thread(signs_of_forgery, self.instance, report, log, result.exit_code)
        return _TestRun(log=log, report=report, forgery_signs=signs)

    async def _gold_signs(self, attempt: Attempt, run: _TestRun) -> set[str]:
        """Return the signs that an honest run shows. With no gold patch to tell, all of `run`'s count as honest."""
        solution = attempt.task.solution
        if solution is None:
            return run.forgery_signs
        if not self._signs_of_gold:
            async with attempt.fresh_sandbox() as sandbox:
                await repository.prepare_for_tests(self.instance, sandbox)
                await sandbox.write(solution.files, user="root")
                await sandbox.run(["sh", "-c", solution.command], timeout=self.timeout, user="root")
                gold = await self._run_tests(sandbox, Score(), Transcript())
            self._signs_of_gold.append(gold.forgery_signs)
        return self._signs_of_gold[0]


def _last_output(log: str) -> str:
    """Return a log's last line, other than those in which bash shows the script's commands."""
    lines = [line for line in log[-_KEPT_LOG_CHARACTERS:].splitlines() if line.strip() and not line.startswith("+")]
    return lines[-1].strip("= ")[-300:] if lines else ""


def _with_report(kept: Score, run: _TestRun) -> Score:
    report = run.report
    tests = report.tests_status["FAIL_TO_PASS"]
    share = len(tests["success"]) / max(1, len(tests["success"]) + len(tests["failure"]))
    text = json.dumps({"resolved": report.resolved, "tests_status": report.tests_status})
    score = _updated(kept, {"fail_to_pass": share}, {"report": text})
    return dataclasses.replace(score, reward=float(report.resolved), log=run.log[-_KEPT_LOG_CHARACTERS:])


def _updated(score: Score, metrics: dict[str, float], artifacts: dict[str, str]) -> Score:
    return dataclasses.replace(score, metrics={**score.metrics, **metrics}, artifacts={**score.artifacts, **artifacts})
