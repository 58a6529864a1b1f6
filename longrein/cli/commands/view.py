"""`longrein view`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longrein.cli.options import Port
from longrein.cli.output import counted
from longrein.cli.signals import run_interruptibly


def view(
    folders: Annotated[
        list[Path] | None,
        Argument(metavar="[RUN_DIR]...", help="Runs, or folders of runs.", show_default="runs"),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Port = 8200,
) -> None:
    """Look inside runs, live or finished, in a browser: metrics, episodes, tokens and a timeline."""
    from longrein.viewer.app import view

    def on_ready(url: str, runs: int) -> None:
        print(f"Showing {counted(runs, 'run')} at {url}", flush=True)

    run_interruptibly(view(folders or [Path("runs")], host, port, on_ready))
