"""A run's progress: a line for each step, and on a terminal a live status under those."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from longrein.cli.figures import duration, figures
from longrein.orchestrator.state import Progress
from longrein.runtime.terminal import guarded_stdout, printable
from longrein.telemetry.metrics import Metrics


@contextmanager
def showing(file: TextIO) -> Iterator[Progress]:
    console, spinner = Console(file=file, highlight=False, soft_wrap=True), Spinner("dots")
    progress = Progress(
        on_line=lambda line: console.print(Text(step_line(progress, line))),
        on_gateway=lambda url: console.print(Text(f"Learning from the episodes that agents open at {url}")),
    )
    if not (file.isatty() and console.is_interactive):
        yield progress
        return

    def status() -> RenderableType:
        spinner.update(text=Text(status_line(progress), no_wrap=True, overflow="ellipsis"))
        bar = ProgressBar(progress.steps, progress.step, width=min(60, console.width))
        return Group(bar, Text(), spinner) if progress.steps else spinner

    live = Live(console=console, get_renderable=status, transient=True, redirect_stderr=sys.stderr.isatty())
    with live, guarded_stdout():  # The live display puts its own stdout in place of the guarded one.
        yield progress


def step_line(progress: Progress, line: Metrics) -> str:
    parts = [f"step {line['step']:>{len(str(progress.steps))}}/{progress.steps}"]
    return printable("  ".join(parts + figures(line) + _outlook(progress)))


def status_line(progress: Progress) -> str:
    parts = [f"step {progress.step}/{progress.steps}"] if progress.steps else []
    parts += figures(progress.latest)[:2]
    return printable(" · ".join([*parts, *_outlook(progress), progress.doing]))


def _outlook(progress: Progress) -> list[str]:
    parts = [] if progress.running is None else [f"{progress.running} running"]
    if (seconds := progress.seconds_left) is not None and progress.step < progress.steps:
        parts.append(f"{duration(seconds)} left")
    return parts
