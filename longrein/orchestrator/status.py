"""A run as another process sees it: from its routes while it is live, and otherwise from its folder."""

import time
from typing import Literal

import httpx2
import msgspec
import psutil

from longrein.orchestrator.control import ControlCommand
from longrein.runtime.run_folder import SERVERS, RunFolder
from longrein.telemetry.metrics import Metrics, MetricsFile
from longrein.types.errors import LongreinError

Lifecycle = Literal["running", "pausing", "paused", "stopping", "stopped", "finished"]
RUN_HEADER = "x-longrein-run"
_REPLY_SECONDS = 30
_POLL_SECONDS = 0.2


class RunStatus(msgspec.Struct, frozen=True, kw_only=True):
    """What `longrein status --json` prints. The fields after `latest` are known only while the run is live."""

    command: str
    state: Lifecycle
    step: int
    steps: int | None
    saved_step: int | None
    """The step from which a resume would start."""
    latest: Metrics
    """The last value of each metric."""
    activity: str | None = None
    step_seconds: float | None = None
    """The time since the last step ended, or the run began."""
    running: int | None = None
    seconds_left: float | None = None
    saving: bool = False
    """True if a checkpoint is asked for, or is being written."""
    pid: int | None = None
    metrics_url: str | None = None
    gateway_url: str | None = None

    @property
    def live(self) -> bool:
        """True while a process on this machine has the run open."""
        return self.state not in ("stopped", "finished")


def run_mark(run: RunFolder) -> str:
    """Return a value that tells this live run from any other, by whichever path its folder is reached."""
    return str(run.scratch.stat().st_ino)


def status_of(run: RunFolder) -> RunStatus:
    """Ask the run for its status, or read that from its folder if it is not live."""
    return _call(run, "GET", "status") or _stored_status(run)


def send_command(run: RunFolder, command: ControlCommand) -> RunStatus:
    """Send a command to a live run, and return its status just after."""
    status = _call(run, "POST", command)
    if status is not None:
        return status
    run_command = run.record().command
    if run_command in SERVERS and run.gateway_url():
        raise LongreinError(f"`longrein {run_command}` has no steps. Ctrl-C stops it.")
    hint = " To go on with it, run the command that started it." if command == "resume" else ""
    raise LongreinError(f"No run is live in {run.path} on this machine.{hint}")


def await_effect(run: RunFolder, command: ControlCommand, pid: int | None) -> RunStatus:
    """Wait until the run has carried out a command or has ended, and return its status then."""
    status = status_of(run)
    while status.live and _is_pending(command, status):
        time.sleep(_POLL_SECONDS)
        status = status_of(run)
    if status.live:
        return status
    while run.scratch.exists() and _is_running(pid):  # It still holds the folder.
        time.sleep(_POLL_SECONDS)
    status = _stored_status(run)
    if (status.saved_step or 0) != status.step:
        raise LongreinError(f"The run ended without saving step {status.step}. Its own output says why.")
    return status


def _is_pending(command: ControlCommand, status: RunStatus) -> bool:
    match command:
        case "pause":
            return status.state == "pausing"
        case "checkpoint":
            return status.saving
        case "resume":
            return False
        case "stop":
            return True


def _is_running(pid: int | None) -> bool:
    try:
        return pid is not None and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _call(run: RunFolder, method: str, route: str) -> RunStatus | None:
    """Call one of the run's control routes. Return None if the run is not live."""
    url = run.announced("control")
    if url is None:
        return None
    try:
        key = run.admin_key()
    except OSError as error:
        raise LongreinError(f"The run is live, and asking it takes its admin key: {error}") from error
    try:
        headers = {"authorization": f"Bearer {key}", RUN_HEADER: run_mark(run)}
        # No proxy from the environment may see the key.
        reply = httpx2.request(method, f"{url}/{route}", headers=headers, timeout=_REPLY_SECONDS, trust_env=False)
    except httpx2.TimeoutException as error:
        raise LongreinError(f"The run at {url} is there, and has not answered in {_REPLY_SECONDS} s.") from error
    except (OSError, httpx2.TransportError):  # It has just ended.
        return None
    if reply.status_code in (404, 410):  # Another program has the port now.
        return None
    if reply.status_code != 200:
        raise LongreinError(reply.text)
    status = msgspec.json.decode(reply.content, type=RunStatus)
    return msgspec.structs.replace(status, metrics_url=f"{url}/metrics", gateway_url=run.gateway_url())


def _stored_status(run: RunFolder) -> RunStatus:
    command = run.record().command
    gateway_url = run.gateway_url() if command in SERVERS else None
    if gateway_url is not None:
        return RunStatus(
            command=command,
            state="running",
            step=0,
            steps=None,
            saved_step=None,
            latest={},
            metrics_url=f"{gateway_url}/metrics",
            gateway_url=gateway_url,
        )

    latest = MetricsFile(run.metrics).latest()
    step = int(latest.get("step", 0))
    saved_step = max(run.checkpoint_steps(), default=None)
    if command == "eval":
        steps = None
        is_complete = bool(latest)
    else:
        steps = run.settings().get("steps")
        is_complete = step == saved_step and step >= (steps or 0)
    was_closed = not run.scratch.exists()
    return RunStatus(
        command=command,
        state="finished" if is_complete and was_closed else "stopped",
        step=step,
        steps=steps,
        saved_step=saved_step,
        latest=latest,
        activity=None if was_closed else "it was killed, or is live on another machine",
    )
