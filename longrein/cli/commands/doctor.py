"""`longrein doctor`."""

import dataclasses
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from longrein.cli.options import AsJson, Overrides
from longrein.cli.output import counted, print_json
from longrein.cli.signals import run_interruptibly
from longrein.runtime.terminal import printable
from longrein.types.errors import LongreinError

if TYPE_CHECKING:
    from longrein.diagnostics.doctor.checks import DoctorReport

_COLORS = {"ok": "green", "absent": "dim", "warning": "yellow", "problem": "bold red"}


def doctor(
    config: Annotated[str | None, Argument(metavar="[CONFIG.toml]", help="Or only model=NAME, to size it.")] = None,
    overrides: Overrides = None,
    gpus: Annotated[int | None, Option(min=1, max=72, metavar="N", help="Plan for another machine.")] = None,
    gpu_gb: Annotated[float | None, Option(min=1, max=10_000, metavar="GB", help="Each of its GPUs' memory.")] = None,
    nodes: Annotated[int, Option(min=1, max=10_000, metavar="N", help="How many such machines.")] = 1,
    host_gb: Annotated[
        float | None, Option(min=1, metavar="GB", help="Its host's memory.", show_default="twice its GPUs'")
    ] = None,
    cores: Annotated[int | None, Option(min=1, metavar="N", help="Its host's cores.")] = None,
    context: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="In a long episode.", show_default="up to 32768")
    ] = None,
    evaluating: Annotated[bool, Option("--eval", help="Check for `longrein eval`, with no trainer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine and a config, estimate memory, and suggest a split of the GPUs. Exits with 1 on a problem."""
    settings = overrides or []
    if config and "=" in config and not Path(config).exists():
        settings = [config, *settings]
        config = None
    if (gpus is None) != (gpu_gb is None) or (gpus is None and (nodes > 1 or host_gb or cores)):
        raise LongreinError("Describe a machine with both --gpus and --gpu-gb, such as --gpus 8 --gpu-gb 80.")
    if (gpus or context) and not (config or settings):
        raise LongreinError("An estimate needs a model. Give a config, or model=NAME.")
    from longrein.diagnostics.doctor.checks import run_checks
    from longrein.diagnostics.doctor.machine import Machine

    machine = Machine.described(gpus, gpu_gb, nodes, host_gb=host_gb, cores=cores) if gpus and gpu_gb else None
    report = run_interruptibly(
        run_checks(Path(config) if config else None, settings, machine, context, evaluating=evaluating)
    )
    if as_json:
        print_json({"passed": report.passed, **dataclasses.asdict(report)})
    else:
        _print(report)
    raise typer.Exit(0 if report.passed else 1)


def _print(report: "DoctorReport") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from longrein.diagnostics.doctor.fit import MemoryEstimate
    from longrein.diagnostics.doctor.results import gb

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)

    def table(rows: list[tuple[Text | str, str, str]]) -> None:
        grid = Table.grid("", "", "", padding=(0, 2))
        grid.columns[0].no_wrap = True
        grid.columns[1].no_wrap = True
        grid.columns[2].overflow = "fold"
        for first, *others in rows:
            grid.add_row(first, *map(printable, map(str, others)))
        with console.capture() as captured:
            console.print(grid)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=console.file)

    def memory(estimates: list[MemoryEstimate]) -> None:
        rows: list[tuple[Text | str, str, str]] = []
        for estimate in estimates:
            parts = ", ".join(f"{name} {gb(size).removesuffix(' GB')}" for name, size in estimate.parts.items())
            rows.append((f"  {estimate.name}", f"{gb(estimate.bytes):>9}", parts))
        table(rows)

    table([(Text(check.status, _COLORS[check.status]), check.name, check.text) for check in report.checks])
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
    problems = sum(check.status == "problem" for check in report.checks)
    warnings = sum(check.status == "warning" for check in report.checks)
    problem_text = counted(problems, "problem") if problems else "No problems"
    warning_text = counted(warnings, "warning") if warnings else "no warnings"
    print(f"\n{problem_text}, {warning_text}.")
