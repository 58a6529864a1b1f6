"""R2E-Gym, as R2E-Gym/R2E-Gym grades it. Its tests are in the image, and each must pass or fail as the row says."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from longrein.data.columns import structured
from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import FAILING, image_name_for, split_by_success
from longrein.tasks.suites.swebench.instance import TESTBED, GradeReport, Instance, ReadOptions, RowModel

NAME = "R2E-Gym"
OPTIONS = ()

_HIDDEN = (
    *("run_tests.sh", "r2e_tests", "syn_issue.json", "expected_test_output.json", "execution_result.json"),
    *("parsed_commit.json", "modified_files.json", "modified_entities.json"),
)
"""The files that an image may hold in the repository and that give the tests or the fix away."""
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


class _HunkRange(RowModel):
    start: int
    length: int | None = None

    def __str__(self) -> str:
        return f"{self.start}" if self.length is None else f"{self.start},{self.length}"


class _HunkRanges(RowModel):
    old_range: _HunkRange
    new_range: _HunkRange


class _DiffLine(RowModel):
    content: str
    type: Literal["context", "added", "deleted", "note"]


class _DiffLines(RowModel):
    all_lines: list[_DiffLine] = []


class _Hunk(RowModel):
    descriptor: _HunkRanges
    line_group: _DiffLines


class _DiffPath(RowModel):
    path: str


class _DiffHeader(RowModel):
    file: _DiffPath
    misc_line: str | None = None


class _FileDiff(RowModel):
    header: _DiffHeader
    minus_file: _DiffPath | None = None
    plus_file: _DiffPath | None = None
    hunks: list[_Hunk] = []


class _Commit(RowModel):
    file_diffs: list[_FileDiff] = []


class _R2ERow(RowModel):
    repo_name: str
    commit_hash: str
    docker_image: str
    problem_statement: str = ""
    expected_output_json: Annotated[dict[str, str], BeforeValidator(structured)]
    parsed_commit_content: Annotated[_Commit, BeforeValidator(structured)] = _Commit()


@dataclass(frozen=True, kw_only=True)
class _R2ETests:
    statuses: dict[str, str]
    pass_to_pass: tuple[str, ...] = ()

    @property
    def fail_to_pass(self) -> list[str]:
        """A row does not say which of its passing tests failed before the fix."""
        return [name for name, status in self.statuses.items() if status == "PASSED"]

    def grade(self, log: str) -> GradeReport | None:
        statuses = _plain_names(_parse(log))
        if not statuses.keys() & self.statuses.keys():
            return None
        as_expected = {name for name, status in statuses.items() if self.statuses.get(name) == status}
        others = [name for name in self.statuses | statuses if self.statuses.get(name) != "PASSED"]
        return GradeReport(
            resolved=statuses == self.statuses,
            has_failure=any(status in FAILING for status in statuses.values()),
            tests_status={
                "FAIL_TO_PASS": split_by_success(self.fail_to_pass, as_expected),
                "OTHERS": split_by_success(others, as_expected),
            },
        )


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set."""
    return "expected_output_json" in row


def id_of(row: Row) -> str:
    """Make an id for a row, as the set gives none."""
    return f"{row.get('repo_name')}-{row.get('commit_hash')}"


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    columns = _R2ERow.model_validate(row)
    instance_id = str(row.get("instance_id") or id_of(row))
    tagged_issue = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", columns.problem_statement, re.DOTALL)
    return Instance(
        id=instance_id,
        set_name=NAME,
        issue=tagged_issue[1] if tagged_issue else columns.problem_statement,
        image=image_name_for(options.image or columns.docker_image, instance_id),
        env={"PATH": f"{TESTBED}/.venv/bin"},
        patch="".join(_as_patch(diff) for diff in columns.parsed_commit_content.file_diffs if _is_source(diff)),
        hide_script=f"rm -rf /r2e_tests {' '.join(_HIDDEN)}",
        test_files=_HIDDEN,
        test_command=_COMMAND,
        test_script=_SCRIPT,
        expected=_R2ETests(statuses=_plain_names(columns.expected_output_json)),
    )


def _is_source(diff: _FileDiff) -> bool:
    """Return whether a file is Python and not a test. The changes to such files are the gold patch."""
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
    """Read the statuses in pytest's first summary, and name `a.py::Class::test` as `Class.test`."""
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
    """Strip colors and reasons from names. Of names that then are the same, the one that sorts last counts."""
    uncolored = {re.sub(r"\x1b\[\d+m", "", name): status for name, status in statuses.items()}
    return {name.partition(" - ")[0]: uncolored[name] for name in sorted(uncolored)}
