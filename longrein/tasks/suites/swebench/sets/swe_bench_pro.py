"""SWE-bench Pro, as scaleapi/SWE-bench_Pro-os grades it. That repository has a script and a parser for each row."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from pydantic import AliasChoices, Field

from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import FAILING, image_name_for, split_by_success
from longrein.tasks.suites.swebench.instance import (
    GradeReport,
    Instance,
    ReadOptions,
    RowModel,
    TestNames,
    UngradableError,
)
from longrein.tasks.suites.swebench.patches import paths_in
from longrein.types.errors import LongreinError

NAME = "SWE-bench Pro"
OPTIONS = ("checkout",)

_CLONE = "Clone https://github.com/scaleapi/SWE-bench_Pro-os, and set `checkout` to its folder."
_RESULTS = "\n>>>>> Parsed Results\n"
_ELEMENT_WITH_FULL_NAME = "instance_element-hq__element-web-ec0f940ef0e8e3b61078f145f34dc40d1938e6c5-vnan"


class _SweBenchProRow(RowModel):
    instance_id: str = Field(pattern=r"^\w[\w.-]*$")
    repo: str = Field(pattern=r"^[^/]+/[^/]+$")
    base_commit: str
    problem_statement: str
    requirements: str = ""
    interface: str = ""
    patch: str = ""
    test_patch: str = ""
    fail_to_pass: TestNames = Field(validation_alias=AliasChoices("fail_to_pass", "FAIL_TO_PASS"))
    pass_to_pass: TestNames = Field((), validation_alias=AliasChoices("pass_to_pass", "PASS_TO_PASS"))
    before_repo_set_cmd: str
    selected_test_files_to_run: TestNames
    dockerhub_tag: str | None = None


@dataclass(frozen=True, kw_only=True)
class _SweBenchProTests:
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]

    def grade(self, log: str) -> GradeReport | None:
        _, marker, results = log.rpartition(_RESULTS)
        if not marker:
            return None
        tests = json.loads(results)["tests"]
        expected = {*self.fail_to_pass, *self.pass_to_pass}
        if not any(test["name"] in expected for test in tests):
            return None
        passed = {test["name"] for test in tests if test["status"] == "PASSED"}
        return GradeReport(
            resolved=expected <= passed,
            has_failure=any(test["status"] in FAILING for test in tests),
            tests_status={
                "FAIL_TO_PASS": split_by_success(self.fail_to_pass, passed),
                "PASS_TO_PASS": split_by_success(self.pass_to_pass, passed),
            },
        )


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set."""
    return "before_repo_set_cmd" in row


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    columns = _SweBenchProRow.model_validate(row)
    if options.checkout is None:
        raise LongreinError(f"SWE-bench Pro keeps its test scripts in a repository, not in its rows. {_CLONE}")
    if not (options.checkout / "run_scripts").is_dir():
        raise LongreinError(f"`checkout` has no {options.checkout}/run_scripts. {_CLONE}")
    scripts = options.checkout / "run_scripts" / columns.instance_id
    dockerfiles = [
        _read(options.checkout / "dockerfiles" / kind / columns.instance_id / "Dockerfile")
        for kind in ("base_dockerfile", "instance_dockerfile")
    ]
    if options.image is None and re.search(r"(?m)^FROM .*alpine", dockerfiles[0]):
        raise UngradableError("its image is built on Alpine, and a sandbox needs an image with glibc.")
    add_tests = columns.before_repo_set_cmd.strip().split("\n")[-1]
    # Not quoted, as in the harness, with which the lists of expected tests were made.
    command = f"bash /workspace/run_script.sh {','.join(columns.selected_test_files_to_run)}"
    commit = shlex.quote(columns.base_commit)
    return Instance(
        id=columns.instance_id,
        set_name=NAME,
        issue=(
            f"{columns.problem_statement}\n\nRequirements:\n{columns.requirements}\n\n"
            f"New interfaces introduced:\n{columns.interface}"
        ),
        image=image_name_for(options.image, columns.instance_id) if options.image else _image(columns),
        workdir="/app",
        patch=columns.patch,
        reset_script=f"git reset --quiet --hard {commit}\ngit checkout --quiet {commit}",
        test_files=paths_in(columns.test_patch),
        test_command=command,
        test_script=_script(dockerfiles, add_tests, command),
        script_files={f"/workspace/{name}": _read(scripts / name) for name in ("run_script.sh", "parser.py")},
        expected=_SweBenchProTests(fail_to_pass=columns.fail_to_pass, pass_to_pass=columns.pass_to_pass),
    )


def _read(path: Path) -> str:
    if not path.is_file():
        raise UngradableError(f"`checkout` has no {path}. Update that checkout.")
    return path.read_text(encoding="utf-8")


def _image(columns: _SweBenchProRow) -> str:
    """Return a row's image. The first rows that were published had no dockerhub_tag, so theirs is worked out."""
    repo = columns.repo.lower().replace("/", ".")
    name = columns.instance_id.removeprefix("instance_")
    if columns.instance_id != _ELEMENT_WITH_FULL_NAME:
        repo = repo.replace("element-hq.element-web", "element-hq.element")
        name = name.removesuffix("-vnan")
    return f"jefzda/sweap-images:{columns.dockerhub_tag or f'{repo}-{name}'[:128]}"


def _script(dockerfiles: list[str], add_tests: str, command: str) -> str:
    """Write the test script.

    `add_tests` takes the tests from the commit of the fix, which is in the image's history.
    """
    variables = re.findall(r"(?m)^[ \t]*ENV(.*)", "\n".join(dockerfiles))
    logs = "/workspace/stdout.log /workspace/stderr.log"
    lines = [
        *(f"export{variable.rstrip()}" for variable in variables),
        "cd /app",
        add_tests,
        f"{command} > /workspace/stdout.log 2> /workspace/stderr.log",
        "test_status=$?",
        f"cat {logs}",
        f"python /workspace/parser.py {logs} /workspace/output.json || exit",
        f"printf %s {shlex.quote(_RESULTS)}",
        "cat /workspace/output.json",
        "exit $test_status",
    ]
    return "\n".join(lines) + "\n"
