"""`longrein engine`."""

from pathlib import Path
from typing import Annotated, Literal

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
    quantization: Annotated[
        Literal["fp8", "int4"] | None, Option(help="The trainer.quantization of the runs that it will serve.")
    ] = None,
) -> None:
    """On an inference host: run an engine, and apply the deltas that a trainer sends."""
    from longrein.orchestrator.commands.host_engine import host_engine
    from longrein.orchestrator.partial_configs import load_engine

    def on_ready(url: str, engine_url: str) -> None:
        print(f"Ready for a run with engine.url={url}\nThe engine itself is at {engine_url}", flush=True)

    config = load_engine(settings or ())
    run_interruptibly(host_engine(config, model, host, port, log, on_ready, quantization=quantization))
