"""The `harness` commands."""

import dataclasses
from typing import Annotated

import typer
from typer import Argument, Option

from longrein.cli.running import AsJson, print_json, run

app = typer.Typer(no_args_is_help=True, help="List the harnesses, or check one against a scripted model.")


@app.command("list")
def list_harnesses(as_json: AsJson = False) -> None:
    """List the built-in harnesses, and those of installed packages."""
    from longrein.harnesses.catalog import catalogue

    entries = catalogue()
    if as_json:
        return print_json(list(map(dataclasses.asdict, entries)))
    names, versions = (max(len(getattr(entry, field)) for entry in entries) for field in ("name", "version"))
    for entry in entries:
        print(f"{entry.name:<{names}}  {entry.version:<{versions}}  {entry.summary}")
    return None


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
    seen = run(check_harness(config, reply or ()))
    report = harness_report(seen.model, seen.episode, seen.tree, seen.routes, config.history, PROMPT)
    if as_json:
        print_json({"passed": report.passed, **dataclasses.asdict(report)})
    else:
        print(harness_text(report))
    raise typer.Exit(0 if report.passed else 1)
