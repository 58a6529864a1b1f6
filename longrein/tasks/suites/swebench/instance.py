"""The one record that the rows of every SWE set are turned into."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Protocol

from pydantic import AfterValidator, BaseModel, BeforeValidator

from longrein.data.columns import structured
from longrein.types.errors import LongreinError

TESTBED = "/testbed"
CONDA_ENV = {"PATH": "/opt/miniconda3/envs/testbed/bin"}


class UngradableError(LongreinError):
    """A row that is well formed, but that cannot be given the verdict of its own harness."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The settings that change how a row is read."""

    image: str | None = None
    test_command: str | None = None
    checkout: Path | None = None


@dataclass(frozen=True, kw_only=True)
class GradeReport:
    """The verdict that a set's harness gives on a test log."""

    resolved: bool
    """Whether the patch counts as a fix."""
    has_failure: bool
    """Whether any test failed, expected or not."""
    tests_status: Mapping[str, Mapping[str, Sequence[str]]]
    """For each list of expected tests, such as FAIL_TO_PASS, those under "success" and those under "failure"."""


class ExpectedTests(Protocol):
    """The tests that an instance is graded by, and its set's rule for reading their log."""

    @property
    def fail_to_pass(self) -> Sequence[str]:
        """The tests that show the fix."""

    @property
    def pass_to_pass(self) -> Sequence[str]:
        """The tests that pass before the fix, and must still pass."""

    def grade(self, log: str) -> GradeReport | None:
        """Return the verdict of the set's own harness, or None if the log shows no expected test."""


@dataclass(frozen=True, kw_only=True)
class Instance:
    """One SWE task, whichever set it is from: an issue, an image with its repository, and how a patch is tested."""

    id: str
    set_name: str
    issue: str
    image: str
    workdir: str = TESTBED
    env: Mapping[str, str] = field(default_factory=dict)
    patch: str
    """The gold patch, or the bug if `patch_is_bug`. It is empty if the row has none."""
    patch_is_bug: bool = False
    """Whether the image holds the right code, so that the task is to undo `patch`."""
    reset_script: str = ""
    """A script that brings the image's repository to the state that the agent's patch applies to."""
    hide_script: str = ""
    """A script that then deletes from the agent's sandbox the tests that it must not see."""
    test_files: Sequence[str]
    """Paths that the agent's patch may not change."""
    test_command: str
    test_script: str
    """A script that runs `test_command` on the patched repository, and prints the log."""
    script_files: Mapping[str, str] = field(default_factory=dict)
    """The files that `test_script` needs, by path."""
    expected: ExpectedTests


def _interned(names: tuple[str, ...]) -> tuple[str, ...]:
    """Keep one copy of each name, as thousands of rows of one repository list the same tests."""
    return tuple(map(sys.intern, map(str, names)))


TestNames = Annotated[tuple[str, ...], BeforeValidator(structured), AfterValidator(_interned)]


class RowModel(BaseModel, coerce_numbers_to_str=True):
    """The base of the models that check the columns which a set is graded by. Other columns are ignored."""
