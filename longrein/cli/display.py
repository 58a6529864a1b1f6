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

from longrein.runs.progress import Progress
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

    with Live(console=console, get_renderable=status, transient=True, redirect_stderr=sys.stderr.isatty()):
        yield progress


def step_line(progress: Progress, line: Metrics) -> str:
    parts = [f"step {line['step']:>{len(str(progress.steps))}}/{progress.steps}"]
    if "train/reward" in line:
        parts += [f"reward {line['train/reward']:.3f}", f"staleness {line['train/staleness_max']:.0f}"]
        parts += [f"delta {line['weights/delta_bytes'] / 1e6:.2f} MB"]
        parts += [f"faults {line['train/faults']:.0f}"] if line.get("train/faults") else []
        parts += [f"too stale {line['train/dropped_stale']:.0f}"] if line.get("train/dropped_stale") else []
    if "eval/reward" in line:
        parts.append(f"held-out {line['eval/reward']:.3f}")
    return "  ".join(parts + _outlook(progress))


def status_line(progress: Progress) -> str:
    parts = [f"step {progress.step}/{progress.steps}"] if progress.steps else []
    if "train/reward" in progress.latest:
        latest = progress.latest
        parts += [f"reward {latest['train/reward']:.2f}", f"staleness {latest['train/staleness_max']:.0f}"]
    activity = progress.activity or (progress.stream.activity if progress.stream else "")
    return " · ".join([*parts, *_outlook(progress), activity])


def _outlook(progress: Progress) -> list[str]:
    parts = [f"{source.running} running"] if (source := progress.stream or progress.runner) else []
    if (seconds := progress.seconds_left) is not None and progress.step < progress.steps:
        minutes, seconds = divmod(round(seconds), 60)
        parts.append(f"{minutes // 60}h{minutes % 60:02} left" if minutes >= 60 else f"{minutes}m{seconds:02} left")
    return parts
