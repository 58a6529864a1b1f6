"""A shell command as a verifier."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from longrein.sandboxes.sandbox import CommandResult
from longrein.tasks.task import Attempt, Score, Task, VerifierError
from longrein.tasks.work import WorkRules, grading_sandbox

_EVERY_LINE = r"""
longrein_pending=
for longrein_line do
  longrein_pending="$longrein_pending$longrein_line
"
  /bin/sh -n -c "{ :
$longrein_pending}" 2>/dev/null || continue
  eval "$longrein_pending"
  longrein_status=$?
  [ "$longrein_status" = 0 ] || exit "$longrein_status"
  longrein_pending=
done
eval "$longrein_pending"
"""
"""A script that runs its arguments as the lines of one script, and stops at the first whole command that fails.

`sh -e` would pass over `a && b` and `! a`. Lines are whole once the shell can parse them between braces.
"""
_MISSING_PROGRAM = re.compile(r"^\S+: (?:line )?\d+: (?:eval: )?([^\s:]+): (?:command )?not found$", re.M)
_MISSING_SCRIPT = re.compile(r"(?:can't open file '|sh: 0: cannot open |file or directory not found: )([^\s':]+)")
_MISSING_MODULE = re.compile(r"No module named '?(\w+)'?$", re.M)
_SYNTAX_ERROR = re.compile(r'File "([^"]+)", line \d+\n(?:.*\n){0,2}(?:E +)?(?:Syntax|Indentation|Tab)Error')
_MISSING_NODE_MODULE = re.compile(r"Cannot find (?:module|package) '(\w[\w.-]*)'")
_MISSING_IN_MAKE = re.compile(r"^make(?:\[\d+\])?: ([\w.+-]+): (?:No such file or directory|Command not found)$", re.M)
_SHELL_ERROR = re.compile(
    r"^(\S+): (?:line )?\d+: (?:eval: )?(set: Illegal option.*|Bad substitution|[Ss]yntax error.*)$", re.M
)
_KILLED = (137, 143)
"""The exit codes that a shell gives for a child that got SIGKILL or SIGTERM."""
_TEST_RUNNERS = ("pytest", "unittest", "nose", "tox")


@dataclass(frozen=True)
class CommandVerifier:
    """A verifier that gives 1 if its shell command exits with 0, and otherwise 0."""

    command: str
    files: Mapping[str, str]
    timeout: float
    _: KW_ONLY
    rules: WorkRules = WorkRules()  # noqa: RUF009  # It is frozen.
    is_penalty: bool = False
    """Whether passing lowers the reward, so that a crash must not count as failing."""

    def describe(self) -> dict[str, Any]:
        """Return what `longrein tasks show` prints."""
        return {"command": self.command, "files": sorted(self.files), "timeout": self.timeout, **self.rules.describe()}

    async def score(self, attempt: Attempt) -> Score:
        """Run the command on the agent's work, and score its result."""
        async with grading_sandbox(attempt, self.rules, self.command, self.files) as work:
            await work.sandbox.write(self.files)
            result = await work.sandbox.run(self._shell_command(), timeout=self.timeout)
            attempt.transcript.note_command(self.command, result)
            score = Score(float(result.succeeded), log=result.output + work.note)
            if not result.succeeded:
                if result.exit_code in _KILLED and result.limit is None:
                    # The shell outlives a child that is killed from outside, and only a second try tells who did it.
                    raise VerifierError("The verifier's command was killed.", kept=score)
                problem = self._why_no_verdict(attempt.task, result)
                if problem:
                    raise VerifierError(f"The verifier's command {problem}", transient=False, kept=score)
        return score

    def _shell_command(self) -> list[str]:
        if "\n" not in self.command.strip():
            return ["/bin/sh", "-c", self.command]
        # A line that reads `$?` stays with the one before it, whose failure is then for it to judge.
        lines = re.split(r"\n(?!.*\$\?)", self.command)
        return ["/bin/sh", "-c", _EVERY_LINE, "sh", *lines]

    def _why_no_verdict(self, task: Task, result: CommandResult) -> str | None:
        """Return why a failed command says nothing of the work, or None if it failed as on a wrong answer."""
        if result.limit is not None:
            return f"hit its {result.limit} limit."
        missing = next(self._missing(task, result.output), None)
        if missing:
            return f"needs {missing}, which its sandbox lacks. Put that in the image or in the verifier's files."
        for path in _SYNTAX_ERROR.findall(result.output):
            if self._is_verifier_file(path):
                return f"runs {path}, which is not valid Python."
        for script, error in _SHELL_ERROR.findall(result.stderr):
            if script in ("sh", "/bin/sh"):
                return f"is not valid for /bin/sh ({error}). For bash's syntax, run `bash -c` or a script in its files."
            if self._is_verifier_file(script):
                return f"runs {script}, which is not valid for its shell ({error})."
        if self.is_penalty and (result.exit_code > 125 or _has_crashed(result.stderr)):
            return f"crashed with exit code {result.exit_code}."
        return None

    def _is_verifier_file(self, path: str) -> bool:
        return any(f"/{path}".endswith(f"/{name.removeprefix('./').lstrip('/')}") for name in self.files)

    def _missing(self, task: Task, output: str) -> Iterator[str]:
        """Yield what the command could not find, and the agent was never asked for."""
        builds_first = re.search(r"[;&|\n]", self.command.strip()) is not None
        can_install = self.rules.in_place or bool(self.rules.paths) or "PATH" in self.command
        for program in _MISSING_PROGRAM.findall(output) + _MISSING_IN_MAKE.findall(output):
            if "/" in program:
                if not builds_first and not _mentions(task, program):
                    yield program
            elif not (can_install and _mentions(task, program)):
                yield f"the program {program}"
        for script in _MISSING_SCRIPT.findall(output):
            if not builds_first and not _mentions(task, script):
                yield script
        for module in _MISSING_MODULE.findall(output):
            if module in _TEST_RUNNERS or not _mentions(task, module):
                yield f"the Python module {module}"
        for module in _MISSING_NODE_MODULE.findall(output):
            if not _mentions(task, module):
                yield f"the Node module {module}"


def _has_crashed(stderr: str) -> bool:
    return "Traceback (most recent call last)" in stderr and "AssertionError" not in stderr


def _mentions(task: Task, path: str) -> bool:
    """Return whether the task names this file, program or module, so that the agent could know to provide it."""
    name = re.compile(rf"(?<!\w){re.escape(path.rstrip('/').rpartition('/')[2])}(?!\w)", re.IGNORECASE)
    texts = [task.prompt, *task.files, *(text for text in task.files.values() if isinstance(text, str))]
    return any(name.search(text) for text in texts)
