"""A run as another process sees it: from its routes while it is live, and otherwise from its folder."""

import http.client
import time
from collections.abc import Callable
from contextlib import closing
from typing import Literal
from urllib.parse import urlsplit

import msgspec
import psutil

from longrein.runtime.run_folder import SERVERS, RunFolder
from longrein.telemetry.metrics import Metrics, MetricsFile
from longrein.types.errors import LongreinError

ControlCommand = Literal["pause", "resume", "checkpoint", "stop"]
RUN_HEADER = "x-longrein-run"
_ANSWER_SECONDS = 30


class RunStatus(msgspec.Struct, frozen=True):
    command: str
    state: Literal["running", "pausing", "paused", "stopping", "stopped", "finished"]
    step: int
    steps: int | None
    saved_step: int | None
    """Where a resume would start."""
    latest: Metrics
    """The last value of each metric. The rest are known only while the run is live."""
    activity: str | None = None
    step_seconds: float | None = None
    """Since the last step ended, or the run began."""
    running: int | None = None
    seconds_left: float | None = None
    saving: bool = False
    """Whether a checkpoint is asked for, or is being written."""
    pid: int | None = None
    metrics_url: str | None = None
    gateway_url: str | None = None

    @property
    def live(self) -> bool:
        return self.state not in ("stopped", "finished")


def run_mark(run: RunFolder) -> str:
    """The same by whichever path the folder is reached."""
    return str(run.scratch.stat().st_ino)


def status_of(run: RunFolder) -> RunStatus:
    return _ask(run, "GET", "status") or _stored(run)


def give_order(run: RunFolder, order: ControlCommand) -> RunStatus:
    if status := _ask(run, "POST", order):
        return status
    if (command := run.record().command) in SERVERS and run.gateway_url():
        raise LongreinError(f"`longrein {command}` has no steps. Ctrl-C stops it.")
    again = " To go on with it, run the command that started it." if order == "resume" else ""
    raise LongreinError(f"No run is live in {run.path} on this machine.{again}")


def await_effect(run: RunFolder, order: ControlCommand, pid: int | None) -> RunStatus:
    waiting: dict[ControlCommand, Callable[[RunStatus], bool]] = {
        "pause": lambda status: status.state == "pausing",
        "checkpoint": lambda status: status.saving,
    }
    while (status := status_of(run)).live and waiting.get(order, lambda _: True)(status):
        time.sleep(0.2)
    while not status.live and run.scratch.exists() and _is_running(pid):  # It still holds the folder.
        time.sleep(0.2)
    if not status.live and (status.saved_step or 0) != status.step:
        raise LongreinError(f"The run ended without saving step {status.step}. Its own output says why.")
    return status


def _is_running(pid: int | None) -> bool:
    try:
        return pid is not None and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _ask(run: RunFolder, method: str, route: str) -> RunStatus | None:
    if (url := run.announced("control")) is None:
        return None
    try:
        key = run.admin_key()
    except OSError as error:
        raise LongreinError(f"The run is live, and asking it takes its admin key: {error}") from error
    try:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=_ANSWER_SECONDS)) as connection:
            connection.request(
                method, f"/{route}", headers={"authorization": f"Bearer {key}", RUN_HEADER: run_mark(run)}
            )
            body = (reply := connection.getresponse()).read()
    except TimeoutError as error:
        raise LongreinError(f"The run at {url} is there, and has not answered in {_ANSWER_SECONDS} s.") from error
    except (OSError, http.client.HTTPException):  # It has just ended.
        return None
    if reply.status in (404, 410):
        return None
    if reply.status != 200:
        raise LongreinError(body.decode(errors="replace"))
    status = msgspec.json.decode(body, type=RunStatus)
    return msgspec.structs.replace(status, metrics_url=f"{url}/metrics", gateway_url=run.gateway_url())


def _stored(run: RunFolder) -> RunStatus:
    command = run.record().command
    if command in SERVERS and (url := run.gateway_url()):
        return RunStatus(command, "running", 0, None, None, {}, metrics_url=f"{url}/metrics", gateway_url=url)
    latest = MetricsFile(run.metrics).latest()
    steps = None if command == "eval" else run.settings().get("steps")
    saved = max((int(path.name) for path in run.checkpoints.glob("*") if path.name.isdecimal()), default=None)
    step = int(latest.get("step", 0))
    finished = bool(latest) if command == "eval" else step == saved and step >= (steps or 0)
    doubt = "it was killed, or is live on another machine" if run.scratch.exists() else None
    return RunStatus(command, "finished" if finished and not doubt else "stopped", step, steps, saved, latest, doubt)
