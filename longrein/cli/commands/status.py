"""`longrein status`."""

from typing import TYPE_CHECKING

from longrein.cli.options import AsJson, RunDir
from longrein.cli.output import print_json
from longrein.telemetry.console import duration, figures

if TYPE_CHECKING:
    from longrein.orchestrator.status import RunStatus


def status(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Say how far a run is, and what it is doing now."""
    from longrein.orchestrator.status import status_of
    from longrein.runtime.run_folder import RunFolder

    print_status(status_of(RunFolder.existing(run_dir)), as_json=as_json)


def print_status(status: "RunStatus", *, as_json: bool) -> None:
    """Print a run's status as a short table, without the rows that do not apply to it."""
    import msgspec

    from longrein.runtime.run_folder import SERVERS

    if as_json:
        print_json(msgspec.to_builtins(status))
        return
    has_steps = status.command not in ("eval", *SERVERS)
    process = f", process {status.pid}" if status.pid else ""
    rows: dict[str, str | None] = {"state": f"{status.state} ({status.command}{process})"}
    if has_steps:
        rows["step"] = f"{status.step} of {status.steps}" if status.steps else str(status.step)
    rows["now"] = _activity_text(status, has_steps=has_steps)
    if status.seconds_left:
        rows["time left"] = duration(status.seconds_left)
    if has_steps:
        rows["checkpoint"] = f"step {status.saved_step}" if status.saved_step else "none yet"
    rows["latest"] = "  ".join(figures(status.latest))
    rows["gateway"] = status.gateway_url
    rows["metrics"] = status.metrics_url
    print("\n".join(f"{name:<11}{text}" for name, text in rows.items() if text))


def _activity_text(status: "RunStatus", *, has_steps: bool) -> str:
    parts = []
    if status.activity and status.state != "paused":
        parts.append(status.activity)
    if status.running is not None:
        parts.append(f"{status.running} episodes running")
    if status.step_seconds is not None and has_steps:
        since = "the last step" if status.step else "the start"
        parts.append(f"{duration(status.step_seconds)} since {since}")
    return ", ".join(parts)
