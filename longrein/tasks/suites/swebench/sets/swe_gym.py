"""SWE-Gym, as SWE-Gym/SWE-Bench-Fork grades it. It has SWE-bench's old columns, and eleven repositories of its own."""

import re
import shlex
from dataclasses import dataclass

from pydantic import Field

from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import (
    between_markers,
    conda_script,
    grade_statuses,
    image_name_for,
    parse_old_pytest_v2,
)
from longrein.tasks.suites.swebench.instance import CONDA_ENV, GradeReport, Instance, ReadOptions, RowModel, TestNames
from longrein.tasks.suites.swebench.patches import changes_in, paths_in, runnable_paths

NAME = "SWE-Gym"
OPTIONS = ("test_command",)

_IMAGE = "xingyaoww/sweb.eval.x86_64.{id_s}:latest"
_COMMANDS = {
    "bokeh/bokeh": "pytest -rA -n0",
    "conan-io/conan": "pytest -n0 -rA",
    "dask/dask": "pytest -n0 -rA --color=no",
    "facebookresearch/hydra": "pytest -rA --tb=long",
    "getmoto/moto": "pytest -n0 -rA",
    "iterative/dvc": "pytest -rA",
    "modin-project/modin": "pytest -n0 -rA",
    "pandas-dev/pandas": "pytest -rA --tb=long",
    "project-monai/monai": "pytest -rA",
    "pydantic/pydantic": "pytest -rA --tb=short -vv -o console_output_style=classic --no-header",
    "python/mypy": "pytest -n0 -rA -k",
}
_PIP = "python -m pip install"
_RepoVersion = tuple[int, ...]


class _SweGymRow(RowModel):
    instance_id: str = Field(min_length=1)
    repo: str
    version: str = Field(pattern=r"\d")
    base_commit: str
    problem_statement: str
    patch: str = ""
    test_patch: str
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames = ()
    image: str | None = None


@dataclass(frozen=True, kw_only=True)
class _SweGymTests:
    repo: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]

    def grade(self, log: str) -> GradeReport | None:
        from swebench.harness.log_parsers.python import parse_log_pytest

        if "applied patch" not in log.lower():  # The tests were not added.
            return None
        output = between_markers(log)
        if self.repo == "pydantic/pydantic":  # pytest-pretty drops the summary, so the verbose lines are read.
            statuses = parse_old_pytest_v2(re.sub(r"FAILED(\x1b\[\d+m|[ \t])*(?<!\x1b)\[.*?\]", "FAILED", output))
        else:
            statuses = parse_log_pytest(output, None)
        return grade_statuses(statuses, self.fail_to_pass, self.pass_to_pass)


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set."""
    return str(row.get("repo")).lower() in _COMMANDS and not {"eval_script", "test_cmds"} & row.keys()


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    columns = _SweGymRow.model_validate(row)
    repo = columns.repo.lower()
    version = tuple(int(number) for number in re.findall(r"\d+", columns.version))
    command = _test_command(repo, version, columns.test_patch, options.test_command)
    return Instance(
        id=columns.instance_id,
        set_name=NAME,
        issue=columns.problem_statement,
        image=image_name_for(options.image or columns.image or _IMAGE, columns.instance_id),
        env=CONDA_ENV,
        patch=columns.patch,
        test_files=paths_in(columns.test_patch),
        test_command=command,
        test_script=conda_script(_install_commands(repo, version), columns.base_commit, columns.test_patch, command),
        expected=_SweGymTests(repo=repo, fail_to_pass=columns.FAIL_TO_PASS, pass_to_pass=columns.PASS_TO_PASS),
    )


def _test_command(repo: str, version: _RepoVersion, test_patch: str, runner: str | None) -> str:
    if repo == "python/mypy" and runner is None:  # Its tests are cases in data files.
        cases = re.findall(r"\[case ([^\]]+)\]", test_patch)
        runner = "pytest -rA -k" if version >= (1, 7) else _COMMANDS[repo]
        return f"{runner} {shlex.quote(' or '.join(cases))}"
    return f"{runner or _COMMANDS[repo]} {shlex.join(runnable_paths(changes_in(test_patch)))}"


def _install_commands(repo: str, version: _RepoVersion) -> list[str]:
    """Return the commands that the set's harness runs between the patch and the tests."""
    match repo:
        case "bokeh/bokeh" if version >= (3,):
            return [f"{_PIP} -e .", f"{_PIP} bokeh_sampledata"]
        case "bokeh/bokeh":
            pins = 'pip install "setuptools<66" "jinja2<3.1"'
            return [pins, 'printf "1\n" | python setup.py develop', "bokeh sampledata"]
        case "conan-io/conan":
            return _install_conan(version)
        case "dask/dask":
            return [f"{_PIP} --no-deps -e ."]
        case "facebookresearch/hydra":
            return _install_hydra(version)
        case "getmoto/moto":
            return ["make init"]
        case "iterative/dvc":
            return _install_dvc(version)
        case "modin-project/modin" if version < (0, 20):
            return [f"{_PIP} -e .", f"{_PIP} numpy==1.23.1 protobuf==3.20.1"]
        case "modin-project/modin":
            return [f"{_PIP} -e ."]
        case "pandas-dev/pandas":
            pins_for_pandas = [f"{_PIP} 'numpy<2'"] if version < (2, 2) else []
            build = f"{_PIP} -ve . --no-build-isolation -Ceditable-verbose=true"
            return [*pins_for_pandas, build, "pip uninstall pytest-qt -y"]
        case "project-monai/monai":
            return [
                r"sed -i '/^git+https:\/\/github.com\/Project-MONAI\//d' requirements-dev.txt",
                f"{_PIP} types-pkg-resources==0.1.3 pytest",
                "pip install -r requirements-dev.txt",
                "python setup.py develop",
            ]
        case "pydantic/pydantic":
            return ['export PATH="$HOME/.local/bin:$PATH"', "pdm add pre-commit", "make install"]
        case _:  # mypy
            runners = ["pip install pytest pytest-xdist"] if version < (1,) else []
            return [f"{_PIP} -r test-requirements.txt", f"{_PIP} -e .", *runners, "hash -r"]


def _install_conan(version: _RepoVersion) -> list[str]:
    commands = ["export PYTHONPATH=${PYTHONPATH:-}:$(pwd)"]
    if version < (1, 60) or version == (2, 0):
        commands += ["echo 'cython<3' > /tmp/constraint.txt", "export PIP_CONSTRAINT=/tmp/constraint.txt"]
    return commands + [f"{_PIP} -r conans/requirements{part}.txt" for part in ("", "_server", "_dev")]


def _install_dvc(version: _RepoVersion) -> list[str]:
    commands = [
        f"{_PIP} --upgrade pip wheel GitPython",
        f'{_PIP} "cython<3.0.0" && {_PIP} --no-build-isolation pyyaml==5.4.1',
        f"{_PIP} git+https://github.com/iterative/mock-ssh-server.git || true",
        f"{_PIP} -r tests/requirements.txt || true",
        f"{_PIP} -r test-requirements.txt || true",
        f'{_PIP} -e ".[tests,dev,all_remotes,all,testing]"',
    ]
    if version < (3, 4):
        commands += [f'{_PIP} "numpy<=1.20"', f'{_PIP} "pytest<8"']
    return commands


def _install_hydra(version: _RepoVersion) -> list[str]:
    commands = []
    if version < (1, 3):
        isort = "github.com/timothycrosley/isort"
        requirements = "requirements/requirements.txt"
        commands += [
            f"sed -i 's|isort@git+git://{isort}|isort@git+https://{isort}|g' requirements/dev.txt",
            f'{{ tail -n1 {requirements} | grep -q "." && echo ""; }} >> {requirements}',
            f'echo "pip==24.0" >> {requirements}',
            'pip install "pip==24.0"',
        ]
    return [*commands, "pip install -r requirements/dev.txt", "pip install -e ."]
