"""SWE-smith, whose `swesmith` package has each repository's test command and log parser.

An image holds a repository's right code and serves many rows. A row's `patch` is the bug that is put into it.
"""

import functools
import shlex
from dataclasses import dataclass
from typing import Any
from unittest import mock

from pydantic import Field

from longrein.data.rows import Row
from longrein.runtime.extras import require
from longrein.tasks.suites.swebench.harness_parts import (
    between_markers,
    grade_statuses,
    image_name_for,
    marked_script,
    stub_module,
)
from longrein.tasks.suites.swebench.instance import (
    CONDA_ENV,
    TESTBED,
    GradeReport,
    Instance,
    ReadOptions,
    RowModel,
    TestNames,
    UngradableError,
)
from longrein.tasks.suites.swebench.patches import paths_in, with_patch_on_stdin
from longrein.tasks.suites.swebench.protection import is_test_path

NAME = "SWE-smith"
OPTIONS = ()

_GONE_FROM_SWEBENCH = {"DOCKER_USER": "root", "DOCKER_WORKDIR": TESTBED, "KEY_INSTANCE_ID": "instance_id"}


class _SweSmithRow(RowModel):
    instance_id: str = Field(min_length=1)
    repo: str
    problem_statement: str = ""
    patch: str = Field(min_length=1)
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames = ()
    image_name: str


@dataclass(frozen=True, kw_only=True)
class _SweSmithTests:
    repo: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]

    def grade(self, log: str) -> GradeReport | None:
        statuses = _profile_of(self.repo).log_parser(between_markers(log))
        return grade_statuses(statuses, self.fail_to_pass, self.pass_to_pass)


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set. It has no test patch, as the tests are in the image."""
    return "image_name" in row and not row.get("test_patch") and "install_config" not in row


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    require("swesmith", "swebench", "Grading SWE-smith")
    columns = _SweSmithRow.model_validate(row)
    if columns.repo not in _profiles().registry and not all(".py::" in name for name in columns.FAIL_TO_PASS):
        raise UngradableError(f"the swesmith package does not know {columns.repo}, and its tests are not pytest's.")
    profile = _profile_of(columns.repo)
    fields = {name: getattr(columns, name) for name in ("instance_id", "patch", "FAIL_TO_PASS", "PASS_TO_PASS")}
    if isinstance(profile, _profiles().python.PythonProfile):
        failing_files, passing_files = profile.get_test_files(fields)
        test_files = sorted({*failing_files, *passing_files})
        command = _python_command(profile.test_cmd, columns, test_files)
        hide_script = _delete_files(failing_files, columns.patch)
    else:
        test_files = []
        command = _other_command(profile, fields)
        hide_script = _delete_go_tests(columns.FAIL_TO_PASS) if ".go" in profile.exts else ""
    return Instance(
        id=columns.instance_id,
        set_name=NAME,
        issue=columns.problem_statement,
        image=image_name_for(options.image or columns.image_name, columns.instance_id),
        env=CONDA_ENV,
        patch=columns.patch,
        patch_is_bug=True,
        reset_script=with_patch_on_stdin("git apply --whitespace=nowarn", columns.patch),
        hide_script=hide_script,
        test_files=test_files,
        test_command=command,
        test_script=marked_script([f"cd {TESTBED}"], command),
        expected=_SweSmithTests(
            repo=columns.repo, fail_to_pass=columns.FAIL_TO_PASS, pass_to_pass=columns.PASS_TO_PASS
        ),
    )


def _python_command(runner: str, columns: _SweSmithRow, test_files: list[str]) -> str:
    """Return a command that runs only the files which hold the listed tests, as no others count."""
    if runner.endswith(" -k"):  # mypy's tests are cases in data files.
        cases = (name.rpartition("::")[2] for name in columns.FAIL_TO_PASS + columns.PASS_TO_PASS)
        return f"{runner} {shlex.quote(' or '.join(cases))}"
    if "pytest" not in runner:
        return runner
    return f"{runner} {shlex.join(test_files)}"


def _other_command(profile: Any, fields: dict[str, Any]) -> str:
    if not fields["instance_id"].startswith(f"{profile.repo_name}."):
        raise UngradableError(f"its instance_id does not start with {profile.repo_name}, as its repository's do.")
    return str(profile.get_test_cmd(fields)[0])


def _delete_files(failing_files: list[str], bug: str) -> str:
    """Return a command that hides the failing tests, as SWE-smith does. A source file with a doctest stays."""
    broken = paths_in(bug)
    return shlex.join(
        ["rm", "-f", "--", *(path for path in failing_files if is_test_path(path) and path not in broken)]
    )


def _delete_go_tests(fail_to_pass: tuple[str, ...]) -> str:
    """Return a command that hides the failing Go tests. It finds them in the sandbox, where the package uses GitHub."""
    functions = "|".join(name for name in fail_to_pass if name.isidentifier())
    if not functions:
        return ""
    pattern = shlex.quote(rf"^\s*func\s+({functions})\b")
    return f"grep -rlZE --include='*_test.go' {pattern} . | xargs -0 rm -f"


def _profile_of(repo: str) -> Any:
    """Return a repository's profile. One that a user added with SWE-smith's tools gets the defaults for Python."""
    profiles = _profiles()
    return profiles.registry.get(repo) if repo in profiles.registry else profiles.python.PythonProfile()


@functools.cache
def _profiles() -> Any:
    """Import `swesmith.profiles`, with stubs for the few names that it needs and swebench 5 has dropped."""
    from swebench.harness import constants

    with (
        mock.patch.multiple(constants, create=True, **_GONE_FROM_SWEBENCH),  # type: ignore[call-overload]
        stub_module("swebench.harness.dockerfiles", {"get_dockerfile_env": None}),
    ):
        from swesmith import profiles
    return profiles
