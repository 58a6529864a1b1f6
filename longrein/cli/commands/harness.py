"""`longrein harness list` and `longrein harness check`."""

import dataclasses
from typing import Annotated

import typer
from typer import Argument, Option

from longrein.cli.options import AsJson
from longrein.cli.output import print_json
from longrein.cli.signals import run_interruptibly

app = typer.Typer(no_args_is_help=True, help="List the harnesses, or check one against a scripted model.")


@app.command("list")
def list_harnesses(as_json: AsJson = False) -> None:
    """List the built-in harnesses, and those of installed packages."""
    from longrein.harnesses.catalog import installed_harnesses

    entries = installed_harnesses()
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return
    name_width = max(len(entry.name) for entry in entries)
    version_width = max(len(entry.version) for entry in entries)
    for entry in entries:
        print(f"{entry.name:<{name_width}}  {entry.version:<{version_width}}  {entry.summary}")


@app.command()
def check(
    name: Annotated[str, Argument(metavar="NAME", help="A kind of harness, or a TOML file with a harness table.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[key=value]...", help="Such as harness.version=1.2, sandbox.kind=docker or history=sampled."),
    ] = None,
    reply: Annotated[
        list[str] | None, Option(metavar="TEXT", help="What the model says, in turn, to a harness with its own syntax.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a harness on a short task with a scripted model. Exits with 1 unless its tool ran."""
    from longrein.cli.reports import harness_text
    from longrein.diagnostics.check_harness import check_harness
    from longrein.diagnostics.harness_report import harness_report
    from longrein.orchestrator.partial_configs import load_harness
    from longrein.testing.scripted_model import PROMPT

    config = load_harness(name, overrides or ())
    result = run_interruptibly(check_harness(config, reply or ()))
    report = harness_report(result.model, result.episode, result.tree, result.routes, config.history, PROMPT)
    if as_json:
        print_json({"passed": report.passed, **dataclasses.asdict(report)})
    else:
        print(harness_text(report))
    raise typer.Exit(0 if report.passed else 1)
