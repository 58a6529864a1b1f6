"""The commands that look at a run, and steer a live one."""

import dataclasses
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from longrein.cli.running import AsJson, RunDir, print_json
from longrein.telemetry.console import say

if TYPE_CHECKING:
    from longrein.diagnostics.explain import Explanation
    from longrein.orchestrator.control import ControlCommand
    from longrein.orchestrator.status import RunStatus

app = typer.Typer()
Wait = Annotated[bool, Option(help="Wait until it has taken effect.")]
_BAR, _WIDTH = 24, 100
_LIMITS = {
    "sandboxes": "The sandboxes limit the run.",
    "engine": "The engine limits the run.",
    "tools": "The harness and its tools limit the run.",
    "verifier": "The verifier limits the run.",
    "trainer": "The trainer limits the run.",
    "publishing": "Publishing weights limits the run.",
    "checkpoints": "Checkpoints limit the run.",
    "evaluation": "Evaluations limit the run.",
    "weights": "Getting new weights to the engines limits the run.",
    "agents": "The agents, which run elsewhere, limit the run.",
    "episodes": "The episodes limit the run, which has no record of their stages.",
}


@app.command()
def status(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Say how far a run is, and what it is doing now."""
    from longrein.orchestrator.status import status_of
    from longrein.runtime.run_folder import RunFolder

    _print_status(status_of(RunFolder.existing(run_dir)), as_json)


@app.command()
def explain(
    run_dir: RunDir,
    last: Annotated[int, Option(min=1, metavar="N", help="How many of the latest steps to look at.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Say where a run's time goes, which stage limits it, what to change, and what keeps it from learning."""
    from longrein.diagnostics.explain import explain
    from longrein.runtime.run_folder import RunFolder

    found = explain(RunFolder.existing(run_dir), last)
    print_json(dataclasses.asdict(found)) if as_json else print(_explanation_text(found))


@app.command()
def pause(run_dir: RunDir, wait: Wait = True, as_json: AsJson = False) -> None:
    """Pause a live run after its present step. It keeps its devices."""
    _order(run_dir, "pause", wait, as_json)


@app.command()
def resume(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Let a paused run go on."""
    _order(run_dir, "resume", False, as_json)


@app.command()
def checkpoint(run_dir: RunDir, wait: Wait = True, as_json: AsJson = False) -> None:
    """Have a live run save a checkpoint after its present step."""
    _order(run_dir, "checkpoint", wait, as_json)


@app.command()
def stop(run_dir: RunDir, wait: Wait = True, as_json: AsJson = False) -> None:
    """End a live run after its present step, with a checkpoint and the model."""
    _order(run_dir, "stop", wait, as_json)


def _order(run_dir: RunDir, order: "ControlCommand", wait: bool, as_json: bool) -> None:
    from longrein.orchestrator.status import await_effect, send_command
    from longrein.runtime.run_folder import RunFolder

    status = send_command(run := RunFolder.existing(run_dir), order)
    if wait:
        if status.state != "paused":
            say(f"It takes effect when the present step ends, even if you leave. The run is {status.activity}.")
        status = await_effect(run, order, status.pid)
    _print_status(status, as_json)


def _print_status(status: "RunStatus", as_json: bool) -> None:
    import msgspec

    from longrein.runtime.run_folder import SERVERS
    from longrein.telemetry.console import duration, figures

    if as_json:
        return print_json(msgspec.to_builtins(status))
    has_steps, doing = status.command not in ("eval", *SERVERS), []
    if status.activity and status.state != "paused":
        doing.append(status.activity)
    if status.running is not None:
        doing.append(f"{status.running} episodes running")
    if status.step_seconds is not None and has_steps:
        doing.append(f"{duration(status.step_seconds)} since {'the last step' if status.step else 'the start'}")
    rows = {
        "state": f"{status.state} ({status.command}{f', process {status.pid}' if status.pid else ''})",
        "step": has_steps and f"{status.step}{f' of {status.steps}' if status.steps else ''}",
        "now": ", ".join(doing),
        "time left": status.seconds_left and duration(status.seconds_left),
        "checkpoint": has_steps and (f"step {status.saved_step}" if status.saved_step else "none yet"),
        "latest": "  ".join(figures(status.latest)),
        "gateway": status.gateway_url,
        "metrics": status.metrics_url,
    }
    return print("\n".join(f"{name:<11}{text}" for name, text in rows.items() if text))


def _explanation_text(found: "Explanation") -> str:
    steps = f"steps {found.first_step} to {found.last_step}" if found.first_step < found.last_step else None
    lines = _shares(f"A step ({steps or f'step {found.last_step}'})", found.step_seconds) if found.last_step else []
    lines += [*_shares("An episode", found.episode_seconds), _LIMITS[found.stage]]
    for advice in found.advice:
        lines += [_item(advice.text), *([f"    {' '.join(advice.overrides)}"] if advice.overrides else [])]
    if found.last_step:
        lines += ["", "Trouble with learning:" if found.trouble else "Nothing points to trouble with learning."]
    return "\n".join(lines + [_item(f"{trouble.finding} {trouble.fix}") for trouble in found.trouble])


def _shares(title: str, seconds: dict[str, float]) -> list[str]:
    if not (whole := sum(seconds.values())):
        return []
    rows = [
        f"  {label:<24}{each:8.2f} s {each / whole:4.0%}  {'#' * round(_BAR * each / whole)}".rstrip()
        for label, each in seconds.items()
        if each / whole >= 0.005
    ]
    return [f"{title} takes {whole:.1f} s:", *rows, ""]


def _item(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="- ", subsequent_indent="  ")
