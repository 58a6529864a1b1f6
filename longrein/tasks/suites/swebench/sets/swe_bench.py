"""SWE-bench, with Verified, Lite and Multilingual, as the `swebench` package grades it.

Rows from before its version 5 have no script and no image. Those are written here for its Python repositories.
"""

import shlex
import tempfile
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import END, FAILING, START, conda_script, image_name_for
from longrein.tasks.suites.swebench.instance import (
    CONDA_ENV,
    GradeReport,
    Instance,
    ReadOptions,
    RowModel,
    TestNames,
    UngradableError,
)
from longrein.tasks.suites.swebench.patches import changes_in, paths_in, runnable_paths
from longrein.types.errors import LongreinError

NAME = "SWE-bench"
OPTIONS = ("test_command",)

_IMAGE = "swebench/sweb.eval.x86_64.{id_1776}:latest"
_PARSERS = {
    "astropy/astropy": "astropy",
    "django/django": "django",
    "marshmallow-code/marshmallow": "marshmallow",
    "matplotlib/matplotlib": "matplotlib",
    "mwaskom/seaborn": "seaborn",
    "pallets/flask": "flask",
    "psf/requests": "requests",
    "pvlib/pvlib-python": "pvlib",
    "pydata/xarray": "xarray",
    "pydicom/pydicom": "pydicom",
    "pylint-dev/astroid": "astroid",
    "pylint-dev/pylint": "pylint",
    "pytest-dev/pytest": "pytest",
    "pyvista/pyvista": "pyvista",
    "scikit-learn/scikit-learn": "scikit",
    "sphinx-doc/sphinx": "sphinx",
    "sqlfluff/sqlfluff": "sqlfluff",
    "sympy/sympy": "sympy",
}
_COMMANDS = {
    "django/django": "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
    "sphinx-doc/sphinx": "tox --current-env -epy39 -v --",
    "sympy/sympy": "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose",
}
_REBUILD = "python -m pip install --no-deps --no-build-isolation -e ."
_INSTALLS = {
    "astropy/astropy": _REBUILD,
    "matplotlib/matplotlib": _REBUILD,
    "psf/requests": "python -m pip install .",
    "scikit-learn/scikit-learn": _REBUILD,
}
"""These images hold compiled code, or a copy of the source, which a patch does not reach by itself."""


class _SweBenchRow(RowModel):
    instance_id: str = Field(min_length=1)
    repo: str
    base_commit: str
    problem_statement: str
    patch: str = ""
    test_patch: str = ""
    version: str = ""
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames = ()
    image: str | None = None
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"
    image_assets: Any = None
    test_cmds: Any = None


@dataclass(frozen=True, kw_only=True)
class _SweBenchTests:
    spec: Any
    """The package's `TestSpec`."""

    @property
    def fail_to_pass(self) -> list[str]:
        return list(self.spec.FAIL_TO_PASS)

    @property
    def pass_to_pass(self) -> list[str]:
        return list(self.spec.PASS_TO_PASS)

    def grade(self, log: str) -> GradeReport | None:
        from swebench.harness.grading import get_eval_report, get_logs_eval

        prediction = {"instance_id": self.spec.instance_id, "model_patch": ""}
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(log)
            file.flush()
            statuses, is_valid = get_logs_eval(self.spec, file.name)
            if not is_valid:
                return None
            report = get_eval_report(self.spec, prediction, file.name, include_tests_status=True)[self.spec.instance_id]
        any_succeeded = any(tests["success"] for tests in report["tests_status"].values())
        if not any_succeeded and not statuses.keys() & {*self.fail_to_pass, *self.pass_to_pass}:
            return None
        return GradeReport(
            resolved=report["resolved"],
            has_failure=any(status in FAILING for status in statuses.values()),
            tests_status=report["tests_status"],
        )


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set."""
    return "FAIL_TO_PASS" in row


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    from swebench.harness.log_parsers import PARSER_REGISTRY
    from swebench.harness.utils import make_test_spec

    columns = _SweBenchRow.model_validate(row)
    _check(columns, options)
    image = image_name_for(options.image or columns.image or _IMAGE, columns.instance_id)
    if columns.eval_script:
        script = columns.eval_script
        command = script.partition(f"{START}'\n")[2].partition(f": '{END}")[0].strip()
    else:
        command = _command_for_old_row(columns, options.test_command)
        install = ["export LANG=C.UTF-8 PYTHONIOENCODING=utf8", _INSTALLS.get(columns.repo, "")]
        script = conda_script(install, columns.base_commit, columns.test_patch, command)
    parser = columns.log_parser or f"parse_log_{_PARSERS.get(columns.repo, 'pytest')}"
    if parser not in PARSER_REGISTRY:
        raise UngradableError(f"the swebench package has no log parser {parser!r}.")
    spec = make_test_spec(columns.model_dump() | {"image": image, "eval_script": script, "log_parser": parser})
    return Instance(
        id=columns.instance_id,
        set_name=NAME,
        issue=columns.problem_statement,
        image=image,
        env=CONDA_ENV,
        patch=columns.patch,
        test_files=paths_in(columns.test_patch),
        test_command=command,
        test_script=spec.eval_script if columns.eval_script else script,
        expected=_SweBenchTests(spec=spec),
    )


def _check(columns: _SweBenchRow, options: ReadOptions) -> None:
    if columns.image_assets:
        raise UngradableError("image_assets, which SWE-bench Multimodal needs, are not supported.")
    if columns.eval_script:
        if options.test_command:
            raise LongreinError("it has its own eval_script, so `test_command` would be ignored. Remove that setting.")
        return
    if columns.test_cmds:
        raise UngradableError("it has test_cmds, as SWE-bench-Live's rows do, and that set is not supported.")
    if columns.repo in _PARSERS:
        return
    is_pytest = all(".py" in name for name in columns.FAIL_TO_PASS)
    if not (options.image or columns.image) or not (is_pytest or options.test_command):
        raise UngradableError(
            f"it has no eval_script, and no harness that Longrein knows tests {columns.repo}. For SWE-bench "
            "Multilingual, download the current rows, which have one. For rows of your own, set `image`, and "
            "`test_command` unless pytest runs the tests."
        )


def _command_for_old_row(columns: _SweBenchRow, test_command: str | None) -> str:
    targets = runnable_paths(changes_in(columns.test_patch))
    has_other_files = not all(path.endswith(".py") for path in targets)
    if columns.repo == "django/django":
        targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
    elif has_other_files and columns.repo not in _COMMANDS and not test_command:
        tests = columns.FAIL_TO_PASS + columns.PASS_TO_PASS
        targets = list(dict.fromkeys(test.partition("::")[0] for test in tests))
    runner = test_command or _COMMANDS.get(columns.repo, "pytest -rA")
    if columns.repo not in _PARSERS and not test_command:
        runner += " --color=no"  # A repository's own settings may ask for color, which the parser cannot read.
    return f"{runner} {shlex.join(targets)}"
