"""SWE-rebench V2, as SWE-rebench/SWE-rebench-V2 grades it. That has no package, so its parsers come from a checkout."""

import functools
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from longrein.data.columns import structured
from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import (
    FAILING,
    image_name_for,
    split_by_success,
    stub_module,
    with_plain_newlines,
)
from longrein.tasks.suites.swebench.instance import (
    GradeReport,
    Instance,
    ReadOptions,
    RowModel,
    TestNames,
    UngradableError,
)
from longrein.tasks.suites.swebench.patches import paths_in, with_patch_on_stdin
from longrein.tasks.suites.swebench.sets.swe_rebench import issue_with_interface
from longrein.types.errors import LongreinError

NAME = "SWE-rebench-V2"
OPTIONS = ("checkout",)

_CLONE = "Clone https://github.com/SWE-rebench/SWE-rebench-V2, and set `checkout` to its folder."
_ALSO_IN_SWEBENCH = frozenset(
    f"parse_log_{name}"
    for name in (
        *("ant", "cargo", "chart_js", "cucumber", "doctest", "googletest", "gotest", "jest", "jest_json", "jq"),
        *("karma", "micropython_test", "minitest", "pytest", "pytest_options", "redis", "rspec_transformed_json"),
        *("ruby_unit", "tap", "vitest"),
    )
)
"""The parsers that need no checkout. Others, such as Maven's, have a namesake there that reads logs differently."""
_NUMBER = r"\d+(?:\.\d+)?"
_DURATIONS = (
    re.compile(rf"\s*\[\s*{_NUMBER}\s*m?s\s*\]\s*$", re.IGNORECASE),
    re.compile(rf"\s+in\s+{_NUMBER}\s+m?sec\b", re.IGNORECASE),
    re.compile(rf"\s*\(\s*{_NUMBER}\s*m?s\s*\)\s*$", re.IGNORECASE),
)


class _RebenchV2InstallConfig(RowModel):
    test_cmd: str | list[str]
    log_parser: str


class _RebenchV2Row(RowModel):
    instance_id: str = Field(min_length=1)
    repo: str = Field(pattern=r"^[^/]+/[^/]+$")
    problem_statement: str
    patch: str = ""
    test_patch: str
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames = ()
    install_config: Annotated[_RebenchV2InstallConfig, BeforeValidator(structured)]
    image_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class _RebenchV2Tests:
    parser: str
    checkout: Path | None
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]

    def grade(self, log: str) -> GradeReport | None:
        """The tests that pass must be exactly those that are listed."""
        parsed = _find_parser(self.parser, self.checkout)(with_plain_newlines(log))
        statuses = {_without_duration(name): status for name, status in parsed.items()}
        expected = {*self.fail_to_pass, *self.pass_to_pass}
        if not statuses.keys() & expected:
            return None
        passed = {name for name, status in statuses.items() if status == "PASSED"}
        return GradeReport(
            resolved=passed == expected,
            has_failure=any(status in FAILING for status in statuses.values()),
            tests_status={
                "FAIL_TO_PASS": split_by_success(self.fail_to_pass, passed),
                "PASS_TO_PASS": split_by_success(self.pass_to_pass, passed),
                "NOT_LISTED": {"success": [], "failure": sorted(passed - expected)},
            },
        )


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set.

    The first version's rows describe a conda environment and name no language.
    """
    if "install_config" not in row or "eval_script" in row:
        return False
    config = structured(row["install_config"])
    if not isinstance(config, dict) or config.get("python"):
        return False
    return "language" in row or "base_image_name" in config or isinstance(config.get("test_cmd"), list)


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    columns = _RebenchV2Row.model_validate(row)
    config = columns.install_config
    image = options.image or columns.image_name
    if not image:
        raise UngradableError("it has no image_name. Build its image with SWE-rebench-V2's harness, and set `image`.")
    _find_parser(config.log_parser, options.checkout)
    command = config.test_cmd if isinstance(config.test_cmd, str) else "\n".join(config.test_cmd)
    if not command.strip():
        raise UngradableError("its install_config.test_cmd is empty.")
    return Instance(
        id=columns.instance_id,
        set_name=NAME,
        issue=issue_with_interface(row),
        image=image_name_for(image, columns.instance_id),
        workdir="/" + columns.repo.partition("/")[2],
        patch=columns.patch,
        reset_script="git reset --quiet --hard HEAD",
        test_files=paths_in(columns.test_patch),
        test_command=command,
        test_script=_script(columns.test_patch, command),
        expected=_RebenchV2Tests(
            parser=config.log_parser,
            checkout=options.checkout,
            fail_to_pass=tuple(map(_without_duration, columns.FAIL_TO_PASS)),
            pass_to_pass=tuple(map(_without_duration, columns.PASS_TO_PASS)),
        ),
    )


def _script(test_patch: str, command: str) -> str:
    """Write the test script. The set's parsers expect all of standard output first, and then standard error."""
    lines = [
        "export _JAVA_OPTIONS=-Djava.net.preferIPv6Addresses=false",
        "(",
        "set -e",
        with_patch_on_stdin(
            "git apply -v --3way --recount --ignore-space-change --whitespace=nowarn", test_patch.removesuffix("\n")
        ),
        command,
        ") 2> /tmp/test_errors.txt",
        "test_status=$?",
        "cat /tmp/test_errors.txt",
        "exit $test_status",
    ]
    return "\n".join(lines) + "\n"


def _without_duration(name: str) -> str:
    """Strip the duration that some test runners put in a test's name."""
    for duration in _DURATIONS:
        name = duration.sub("", name)
    return name.strip()


def _find_parser(name: str, checkout: Path | None) -> Callable[[str], dict[str, str]]:
    if checkout is not None:
        parsers = _load_parsers(checkout)
        if name not in parsers:
            raise UngradableError(f"{checkout} has no log parser {name!r}. Update that checkout.")
        return parsers[name]  # type: ignore[no-any-return]
    if name not in _ALSO_IN_SWEBENCH:
        raise UngradableError(f"its log parser, {name}, is only in the repository of its harness. {_CLONE}")
    return functools.partial(_parse_with_swebench, name)


def _parse_with_swebench(name: str, log: str) -> dict[str, str]:
    from swebench.harness.log_parsers import PARSER_REGISTRY

    return dict(PARSER_REGISTRY[name](re.sub(r"(?m)^XFAIL.*", "", log), None))  # This harness knows no such status.


@functools.cache
def _load_parsers(checkout: Path) -> dict[str, Any]:
    folder = checkout / "lib/agent"
    if not (folder / "log_parsers.py").is_file():
        raise LongreinError(f"`checkout` has no {folder}/log_parsers.py. {_CLONE}")
    constants = runpy.run_path(str(folder / "swe_constants.py"))
    with stub_module("lib.agent.swe_constants", constants):  # `lib` is too common a name to put on the path.
        module = runpy.run_path(str(folder / "log_parsers.py"))
    return module | dict(module["NAME_TO_PARSER"])
