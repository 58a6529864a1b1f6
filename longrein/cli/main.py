"""The `longrein` program: the list of its commands, and how it ends after an error or a signal."""

import os
import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from longrein.cli.commands import (
    audit,
    control,
    doctor,
    engine,
    evaluate,
    explain,
    export,
    harness,
    init,
    replay,
    reward,
    run,
    serve,
    sft,
    status,
    tasks,
    tinker,
    train,
    view,
)
from longrein.cli.signals import Interrupted
from longrein.runtime.processes import allow_many_files
from longrein.runtime.terminal import guarded_stdout
from longrein.telemetry.console import say
from longrein.telemetry.logs import configure_logs
from longrein.types.errors import first_cause, known_cause

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(init.init)
app.command()(doctor.doctor)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(sft.sft)
app.command()(reward.reward)
app.command()(replay.replay)
app.command()(serve.serve)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(engine.engine)
app.command()(tinker.tinker)
app.command()(status.status)
app.command()(control.pause)
app.command()(control.resume)
app.command()(control.checkpoint)
app.command()(control.stop)
app.command()(explain.explain)
app.command()(view.view)
app.command()(audit.audit)
app.command()(export.export)
app.add_typer(harness.app, name="harness")
app.add_typer(tasks.app, name="tasks")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("longrein"))
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train the model behind an agent without touching the agent."""
    context.with_resource(guarded_stdout())


def main() -> None:
    """Run the command line. An error with a known cause is one message, and only a bug gets a traceback."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that torch is missing.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Each call is one short text, and idle threads spin.
    allow_many_files()
    configure_logs()
    sys.excepthook = lambda _kind, error, _frames: say("".join(traceback.format_exception(error)).rstrip())
    try:
        app()
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except (Exception, BaseExceptionGroup) as error:  # noqa: BLE001
        cause = known_cause(error)
        if cause is None:
            bug = first_cause(error)
            raise bug from bug.__cause__  # This leaves out the task groups around it.
        say(f"Error: {cause}")
        sys.exit(1)
