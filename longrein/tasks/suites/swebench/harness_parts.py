"""What the sets' harnesses have in common, most of them being forks of SWE-bench's."""

import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from longrein.tasks.suites.swebench.instance import TESTBED, GradeReport
from longrein.tasks.suites.swebench.patches import changes_in, with_patch_on_stdin

START = ">>>>> Start Test Output"
END = ">>>>> End Test Output"
STATUSES = ("PASSED", "FAILED", "SKIPPED", "ERROR", "XFAIL")
FAILING = ("FAILED", "ERROR")
_PASSING = ("PASSED", "XFAIL")


def image_name_for(pattern: str, instance_id: str) -> str:
    """Fill in `{id}`, `{id_1776}` and `{id_s}`, since a registry's names have no capitals and often no `__`."""
    name = instance_id.lower()
    placeholders = {"id": name, "id_1776": name.replace("__", "_1776_"), "id_s": name.replace("__", "_s_")}
    return re.sub(r"\{(\w+)\}", lambda match: placeholders.get(match[1], match[0]), pattern)


def conda_script(install: Sequence[str], base_commit: str, test_patch: str, test_command: str) -> str:
    """Write a script that installs the patched repository, adds the tests and runs them."""
    existing_tests = [change.old_path for change in changes_in(test_patch) if not change.is_added]
    lines = [
        "source /opt/miniconda3/bin/activate",
        "conda activate testbed",
        f"cd {TESTBED}",
        f"git config --global --add safe.directory {TESTBED}",
        *install,
        shlex.join(["git", "checkout", base_commit, *existing_tests]),
        with_patch_on_stdin("git apply -v", test_patch),
    ]
    return marked_script(lines, test_command)


def marked_script(preparation: Sequence[str], test_command: str) -> str:
    """Write a script that prints the tests' output between two markers, and exits as the tests do."""
    lines = ["#!/bin/bash", "set -xo pipefail", *preparation]
    lines += [f": '{START}'", test_command, "test_status=$?", f": '{END}'", "exit $test_status"]
    return "\n".join(lines) + "\n"


def between_markers(log: str) -> str:
    """Return the tests' output in the log of `marked_script`, or nothing if a marker is missing."""
    tests, end, _ = log.partition(START)[2].partition(END)
    return with_plain_newlines(tests) if end else ""


def with_plain_newlines(log: str) -> str:
    """Turn every line ending into LF, as the harnesses do by reading a log in Python's text mode."""
    return log.replace("\r\n", "\n").replace("\r", "\n")


def parse_old_pytest_v2(log: str) -> dict[str, str]:
    """Parse a log as the forks' `parse_log_pytest_v2` does. Unlike swebench 5, it ends a name at a space."""
    statuses = {}
    for colored in log.split("\n"):
        line = re.sub(r"\[\d+m|[\x01-\x1f]", "", colored)
        words = (line.replace(" - ", " ") if line.startswith("FAILED") else line).split()
        if len(words) < 2:
            continue
        if line.startswith(STATUSES):
            statuses[words[1]] = words[0]
        elif line.endswith(STATUSES):
            statuses[words[0]] = words[1]
    return statuses


def grade_statuses(
    statuses: Mapping[str, str], fail_to_pass: Sequence[str], pass_to_pass: Sequence[str]
) -> GradeReport | None:
    """Grade each test's status, or return None if no expected test ran.

    The forks count a skipped FAIL_TO_PASS test as resolved. This does not, as swebench 5 has closed that hole.
    """
    if not any(name in statuses for name in (*fail_to_pass, *pass_to_pass)):
        return None
    fixed = {name for name in fail_to_pass if statuses.get(name) in _PASSING}
    kept = {name for name in pass_to_pass if statuses.get(name, "FAILED") not in FAILING}
    return GradeReport(
        resolved=fixed.issuperset(fail_to_pass) and kept.issuperset(pass_to_pass),
        has_failure=any(status in FAILING for status in statuses.values()),
        tests_status={
            "FAIL_TO_PASS": split_by_success(fail_to_pass, fixed),
            "PASS_TO_PASS": split_by_success(pass_to_pass, kept),
        },
    )


def split_by_success(names: Sequence[str], successes: set[str]) -> dict[str, list[str]]:
    """Sort test names under "success" and "failure", as in a harness's report."""
    return {
        "success": [name for name in names if name in successes],
        "failure": [name for name in names if name not in successes],
    }


@contextmanager
def stub_module(name: str, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Let a harness's code import a module that is not installed, for the length of the block."""
    module = ModuleType(name)
    vars(module).update(attributes)
    sys.modules[name] = module
    try:
        yield
    finally:
        del sys.modules[name]
