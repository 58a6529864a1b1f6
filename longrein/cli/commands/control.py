"""`longrein pause`, `resume`, `checkpoint` and `stop`, which each send one command to a live run."""

from pathlib import Path
from typing import Annotated

from typer import Option

from longrein.cli.commands.status import print_status
from longrein.cli.options import AsJson, RunDir
from longrein.orchestrator.control import ControlCommand
from longrein.telemetry.console import say

Wait = Annotated[bool, Option(help="Wait until it has taken effect.")]


def pause(run_dir: RunDir, wait: Wait = True, as_json: AsJson = False) -> None:
    """Pause a live run after its present step. It keeps its devices."""
    _send(run_dir, "pause", wait=wait, as_json=as_json)


def resume(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Let a paused run go on."""
    _send(run_dir, "resume", wait=False, as_json=as_json)


def checkpoint(run_dir: RunDir, wait: Wait = True, as_json: AsJson = False) -> None:
    """Have a live run save a checkpoint after its present step."""
    _send(run_dir, "checkpoint", wait=wait, as_json=as_json)


def stop(run_dir: RunDir, wait: Wait = True, as_json: AsJson = False) -> None:
    """End a live run after its present step, with a checkpoint and the model."""
    _send(run_dir, "stop", wait=wait, as_json=as_json)


def _send(run_dir: Path, command: ControlCommand, *, wait: bool, as_json: bool) -> None:
    from longrein.orchestrator.status import await_effect, send_command
    from longrein.runtime.run_folder import RunFolder

    run = RunFolder.existing(run_dir)
    status = send_command(run, command)
    if wait:
        if status.state != "paused":
            say(f"It takes effect when the present step ends, even if you leave. The run is {status.activity}.")
        status = await_effect(run, command, status.pid)
    print_status(status, as_json=as_json)
