"""`longrein audit`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from longrein.cli.options import AsJson, PolicyName, RunDir
from longrein.cli.output import print_json

if TYPE_CHECKING:
    from longrein.diagnostics.audit import Audit


def audit(
    run_dir: RunDir,
    sample: Annotated[int, Option(min=1, metavar="N", help="How many turns to re-score.")] = 64,
    policy: PolicyName = None,
    as_json: AsJson = False,
) -> None:
    """Check that the stored tokens are what was sent and sampled. Exits with 1 if they are not."""
    from longrein.cli.reports import audit_text, audits_text
    from longrein.diagnostics.audit import audit, audit_each
    from longrein.runtime.run_folder import RunFolder

    run = RunFolder.existing(run_dir)
    if run.names_policies and policy is None:
        reports = audit_each(run, sample)
        passed = all(report.passed for report in reports.values())
        text = audits_text(reports)
        fields = {"passed": passed, "policies": {name: _fields_of(report) for name, report in reports.items()}}
    else:
        report = audit(run.choose_policy(policy, "--policy"), sample)
        passed = report.passed
        text = audit_text(report)
        fields = _fields_of(report)
    if as_json:
        print_json(fields)
    else:
        print(text)
    raise typer.Exit(0 if passed else 1)


def _fields_of(report: "Audit") -> dict[str, object]:
    return {"passed": report.passed, **dataclasses.asdict(report)}
