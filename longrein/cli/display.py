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

from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.state import RunState
from longrein.runtime.terminal import guarded_stdout, printable
from longrein.telemetry.console import figures, gateway_line, outlook, step_line


@contextmanager
def showing(file: TextIO) -> Iterator[RunHandle]:
    """Yield a handle for a run, whose progress is then shown on `file` for the length of the block."""
    console = Console(file=file, highlight=False, soft_wrap=True)
    state = RunState()
    handle = RunHandle(
        state=state,
        on_line=lambda line: console.print(Text(step_line(state, line))),
        on_gateway=lambda url: console.print(Text(gateway_line(url))),
    )
    if not (file.isatty() and console.is_interactive):
        yield handle
        return

    spinner = Spinner("dots")

    def render() -> RenderableType:
        spinner.update(text=Text(_status_line(state), no_wrap=True, overflow="ellipsis"))
        if not state.steps:
            return spinner
        return Group(ProgressBar(state.steps, state.step, width=min(60, console.width)), Text(), spinner)

    live = Live(console=console, get_renderable=render, transient=True, redirect_stderr=sys.stderr.isatty())
    with live, guarded_stdout():  # The live display puts its own stdout in place of the guarded one.
        yield handle


def _status_line(state: RunState) -> str:
    parts = [f"step {state.step}/{state.steps}"] if state.steps else []
    parts += figures(state.latest)[:2]
    return printable(" · ".join([*parts, *outlook(state), state.description]))
