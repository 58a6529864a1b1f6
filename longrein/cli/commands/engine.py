"""`longrein engine`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longrein.cli.options import Host, ModelOption, Port
from longrein.cli.signals import run_interruptibly


def engine(
    model: ModelOption,
    settings: Annotated[
        list[str] | None,
        Argument(metavar="[key=value]...", help="Keys of the engine table, such as kind=sglang."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8100,
    log: Annotated[Path, Option(metavar="FILE", help="The engine's own output.")] = Path("runs/engine.log"),
) -> None:
    """On an inference host: run an engine, and apply the deltas that a trainer sends."""
    from longrein.orchestrator.commands.host_engine import host_engine
    from longrein.orchestrator.partial_configs import load_engine

    def on_ready(url: str, engine_url: str) -> None:
        print(f"Ready for a run with engine.url={url}\nThe engine itself is at {engine_url}", flush=True)

    run_interruptibly(host_engine(load_engine(settings or ()), model, host, port, log, on_ready))
