"""`longrein doctor`."""

import dataclasses
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from longrein.cli.running import AsJson, Overrides, print_json, run
from longrein.runtime.terminal import printable
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    from longrein.diagnostics.doctor.checks import Report

app = typer.Typer()
_COLOURS = {"ok": "green", "absent": "dim", "warning": "yellow", "problem": "bold red"}


@app.command()
def doctor(
    config: Annotated[str | None, Argument(metavar="[CONFIG.toml]", help="Or only model=NAME, to size it.")] = None,
    overrides: Overrides = None,
    gpus: Annotated[int | None, Option(min=1, max=72, metavar="N", help="Plan for another machine.")] = None,
    gpu_gb: Annotated[float | None, Option(min=1, max=10_000, metavar="GB", help="Each of its GPUs' memory.")] = None,
    nodes: Annotated[int, Option(min=1, max=10_000, metavar="N", help="How many such machines.")] = 1,
    context: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="In a long episode.", show_default="up to 32768")
    ] = None,
    evaluating: Annotated[bool, Option("--eval", help="Check for `longrein eval`, with no trainer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine and a config, estimate memory, and suggest a split of the GPUs. Exits with 1 on a problem."""
    settings = overrides or []
    if config and "=" in config and not Path(config).exists():
        settings, config = [config, *settings], None
    if (gpus is None) != (gpu_gb is None) or (nodes > 1 and gpus is None):
        raise LongreinError("Describe a machine with both --gpus and --gpu-gb, such as --gpus 8 --gpu-gb 80.")
    if (gpus or context) and not (config or settings):
        raise LongreinError("An estimate needs a model. Give a config, or model=NAME.")
    from longrein.diagnostics.doctor.checks import run_checks
    from longrein.diagnostics.doctor.machine import Machine

    other = Machine.described(gpus, gpu_gb, nodes) if gpus and gpu_gb else None
    report = run(run_checks(Path(config) if config else None, settings, other, context, evaluating=evaluating))
    if as_json:
        print_json({"passed": report.passed, **dataclasses.asdict(report)})
    else:
        _print(report)
    raise typer.Exit(0 if report.passed else 1)


def _print(report: "Report") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from longrein.diagnostics.doctor.fit import Estimate
    from longrein.diagnostics.doctor.results import gb

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)

    def table(rows: list[tuple[Text | str, str, str]]) -> None:
        grid = Table.grid("", "", "", padding=(0, 2))
        grid.columns[0].no_wrap, grid.columns[1].no_wrap, grid.columns[2].overflow = True, True, "fold"
        for first, *others in rows:
            grid.add_row(first, *map(printable, map(str, others)))
        with console.capture() as captured:
            console.print(grid)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=console.file)

    def memory(estimates: list[Estimate]) -> None:
        parts = [", ".join(f"{name} {gb(size)[:-3]}" for name, size in each.parts.items()) for each in estimates]
        table([(f"  {each.name}", f"{gb(each.bytes):>9}", text) for each, text in zip(estimates, parts, strict=True)])

    table([(Text(each.status, _COLOURS[each.status]), each.name, each.text) for each in report.checks])
    if report.parameters:
        size = f"{report.parameters / 1e9:.1f}B" if report.parameters >= 1e9 else f"{report.parameters / 1e6:.3g}M"
        print(f"\nEstimated memory, for {size} parameters and episodes of {report.context:,} tokens (--context):")
    if report.memory:
        memory(report.memory)
    if report.split:
        if report.memory:
            print("With the split below:")
        memory(report.memory_with_split)
        print("\nA split of the GPUs that fits, as overrides:\n  " + " \\\n  ".join(map(shlex.quote, report.split)))
    elif report.split is not None:
        print("\nThe config already has the split of the GPUs that would be suggested.")
    problems = sum(each.status == "problem" for each in report.checks)
    warnings = sum(each.status == "warning" for each in report.checks)
    print(f"\n{problems or 'No'} problem{'s' * (problems != 1)}, {warnings or 'no'} warning{'s' * (warnings != 1)}.")
