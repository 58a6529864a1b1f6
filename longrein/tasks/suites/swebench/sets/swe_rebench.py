"""SWE-rebench and its leaderboard, as SWE-rebench/SWE-bench-fork grades them. Each row says how it is tested."""

import shlex
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from longrein.data.columns import structured
from longrein.data.rows import Row
from longrein.tasks.suites.swebench.harness_parts import (
    between_markers,
    conda_script,
    grade_statuses,
    image_name_for,
    parse_old_pytest_v2,
)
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

NAME = "SWE-rebench"
OPTIONS = ()

_PARSERS = ("parse_log_pytest", "parse_log_pytest_options", "parse_log_pytest_v2")


class _RebenchInstallConfig(RowModel):
    test_cmd: str = Field(min_length=1)
    log_parser: str
    install: str | None = None
    eval_commands: list[str] | None = None


class _RebenchRow(RowModel):
    instance_id: str = Field(min_length=1)
    repo: str
    base_commit: str
    problem_statement: str
    patch: str = ""
    test_patch: str
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames = ()
    install_config: Annotated[_RebenchInstallConfig, BeforeValidator(structured)]
    docker_image: str | None = None
    image_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class _RebenchTests:
    parser: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]

    def grade(self, log: str) -> GradeReport | None:
        from swebench.harness.log_parsers import PARSER_REGISTRY

        output = between_markers(log)
        if self.parser == "parse_log_pytest_v2":
            statuses = parse_old_pytest_v2(output)
        else:
            statuses = PARSER_REGISTRY[self.parser](output, None)
        return grade_statuses(statuses, self.fail_to_pass, self.pass_to_pass)


def recognizes(row: Row) -> bool:
    """Return whether a row is of this set."""
    return "install_config" in row and "eval_script" not in row


def read(row: Row, options: ReadOptions) -> Instance:
    """Turn a row into an instance."""
    columns = _RebenchRow.model_validate(row)
    config = columns.install_config
    image = options.image or columns.docker_image or columns.image_name
    if not image:
        raise UngradableError("SWE-rebench has published no image for it. Build one with its harness, and set `image`.")
    if config.log_parser not in _PARSERS:
        raise UngradableError(f"SWE-rebench's harness has no log parser {config.log_parser!r}.")
    targets = runnable_paths([change for change in changes_in(columns.test_patch) if not change.is_deleted])
    if columns.repo == "django/django":
        targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
    command = f"{config.test_cmd} {shlex.join(targets)}"
    install = [*(config.eval_commands or ()), config.install or ""]
    return Instance(
        id=columns.instance_id,
        set_name=NAME,
        issue=issue_with_interface(row),
        image=image_name_for(image, columns.instance_id),
        env=CONDA_ENV,
        patch=columns.patch,
        test_files=paths_in(columns.test_patch),
        test_command=command,
        test_script=conda_script(install, columns.base_commit, columns.test_patch, command),
        expected=_RebenchTests(
            parser=config.log_parser, fail_to_pass=columns.FAIL_TO_PASS, pass_to_pass=columns.PASS_TO_PASS
        ),
    )


def issue_with_interface(row: Row) -> str:
    """Return the row's issue and its `interface`, since the tests call names that the issue alone may not give."""
    issue = str(row["problem_statement"])
    interface = str(row.get("interface", "")).strip()
    if not issue.strip() or interface in issue:
        return issue
    return f"{issue}\n\nInterface:\n{interface}"
