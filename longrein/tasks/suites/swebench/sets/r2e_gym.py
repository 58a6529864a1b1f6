"""R2E-Gym, as R2E-Gym/R2E-Gym grades it. Its tests are in the image, and each must pass or fail as the row says."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from longrein.data.columns import structured
from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import FAILING, image_named, sorted_out
from longrein.tasks.suites.swebench.instance import TESTBED, Columns, Instance, Options, Report

NAME = "R2E-Gym"
OPTIONS = ()

_HIDDEN = (
    *("run_tests.sh", "r2e_tests", "syn_issue.json", "expected_test_output.json", "execution_result.json"),
    *("parsed_commit.json", "modified_files.json", "modified_entities.json"),
)
"""What an image may hold in the repository that gives the tests or the fix away."""
_COMMAND = "bash /root/run_tests.sh"
_SCRIPT = f"""\
export PATH={TESTBED}/.venv/bin:/root/.local/bin:/root/.cargo/bin:$PATH
cd {TESTBED}
find /r2e_tests -name __pycache__ -prune -exec rm -rf {{}} +
mv run_tests.sh /root/run_tests.sh
if [ -e r2e_tests ]; then mv r2e_tests /root/r2e_tests; fi
mv /r2e_tests /root/r2e_tests
ln -s /root/r2e_tests r2e_tests
{_COMMAND}
"""
_LINE_MARKS = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}


class _Range(Columns):
    start: int
    length: int | None = None

    def __str__(self) -> str:
        return f"{self.start}" if self.length is None else f"{self.start},{self.length}"


class _Ranges(Columns):
    old_range: _Range
    new_range: _Range


class _Line(Columns):
    content: str
    type: Literal["context", "added", "deleted", "note"]


class _Lines(Columns):
    all_lines: list[_Line] = []


class _Hunk(Columns):
    descriptor: _Ranges
    line_group: _Lines


class _File(Columns):
    path: str


class _Header(Columns):
    file: _File
    misc_line: str | None = None


class _FileDiff(Columns):
    header: _Header
    minus_file: _File | None = None
    plus_file: _File | None = None
    hunks: list[_Hunk] = []


class _Commit(Columns):
    file_diffs: list[_FileDiff] = []


class _Columns(Columns):
    repo_name: str
    commit_hash: str
    docker_image: str
    problem_statement: str = ""
    expected_output_json: Annotated[dict[str, str], BeforeValidator(structured)]
    parsed_commit_content: Annotated[_Commit, BeforeValidator(structured)] = _Commit()


@dataclass(frozen=True)
class _Expected:
    statuses: dict[str, str]
    pass_to_pass: tuple[str, ...] = ()

    @property
    def fail_to_pass(self) -> list[str]:
        """A row does not say which of its passing tests failed before the fix."""
        return [name for name, status in self.statuses.items() if status == "PASSED"]

    def grade(self, log: str) -> Report | None:
        statuses = _plain_names(_parse(log))
        if not statuses.keys() & self.statuses.keys():
            return None
        as_expected = {name for name, status in statuses.items() if self.statuses.get(name) == status}
        others = [name for name in self.statuses | statuses if self.statuses.get(name) != "PASSED"]
        return Report(
            resolved=statuses == self.statuses,
            has_failure=any(status in FAILING for status in statuses.values()),
            tests_status={
                "FAIL_TO_PASS": sorted_out(self.fail_to_pass, as_expected),
                "OTHERS": sorted_out(others, as_expected),
            },
        )


def recognises(row: Row) -> bool:
    return "expected_output_json" in row


def id_of(row: Row) -> str:
    """Its rows have none of their own."""
    return f"{row.get('repo_name')}-{row.get('commit_hash')}"


def read(row: Row, options: Options) -> Instance:
    columns = _Columns.model_validate(row)
    instance_id = str(row.get("instance_id") or id_of(row))
    tagged_issue = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", columns.problem_statement, re.DOTALL)
    return Instance(
        id=instance_id,
        set_name=NAME,
        issue=tagged_issue[1] if tagged_issue else columns.problem_statement,
        image=image_named(options.image or columns.docker_image, instance_id),
        env={"PATH": f"{TESTBED}/.venv/bin"},
        patch="".join(_as_patch(diff) for diff in columns.parsed_commit_content.file_diffs if _is_source(diff)),
        hide_script=f"rm -rf /r2e_tests {' '.join(_HIDDEN)}",
        test_files=_HIDDEN,
        test_command=_COMMAND,
        test_script=_SCRIPT,
        expected=_Expected(_plain_names(columns.expected_output_json)),
    )


def _is_source(diff: _FileDiff) -> bool:
    """The gold patch is what the commit changed in Python files other than tests."""
    *folders, name = diff.header.file.path.split("/")
    is_test = name.startswith("test_") or name.endswith("_test.py") or {"test", "tests", "Test", "Tests"} & {*folders}
    return name.endswith(".py") and not is_test


def _as_patch(diff: _FileDiff) -> str:
    path = diff.header.file.path
    lines = [f"diff --git a/{path} b/{path}"]
    if diff.header.misc_line:
        lines.append(diff.header.misc_line)
    if diff.minus_file and diff.plus_file:
        lines += [f"--- {diff.minus_file.path}", f"+++ {diff.plus_file.path}"]
    for hunk in diff.hunks:
        lines.append(f"@@ -{hunk.descriptor.old_range} +{hunk.descriptor.new_range} @@")
        lines += [_LINE_MARKS[line.type] + line.content for line in hunk.line_group.all_lines]
    return "\n".join(lines) + "\n"


def _parse(log: str) -> dict[str, str]:
    """Reads pytest's first summary, where `a.py::Class::test` is known as `Class.test`."""
    summaries = re.sub(r"\x1b\[[0-9;]*m|\r", "", log).split("short test summary info")[1:]
    if not summaries:
        return {}
    statuses = {}
    for line in summaries[0].strip().split("\n"):
        status = next((word for word in ("PASSED", "FAILED", "ERROR") if word in line), None)
        name = ".".join(line.split("::")[1:])
        if status == "PASSED":
            statuses[name] = status
        elif status is not None:
            statuses[name.partition(" - ")[0]] = status
    return statuses


def _plain_names(statuses: dict[str, str]) -> dict[str, str]:
    """Without colours and reasons. Of names that then are the same, the one that sorts last counts."""
    uncoloured = {re.sub(r"\x1b\[\d+m", "", name): status for name, status in statuses.items()}
    return {name.partition(" - ")[0]: uncoloured[name] for name in sorted(uncoloured)}
