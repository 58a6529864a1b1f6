"""A live run's own routes: its metrics, its status, and the commands to pause, save or stop it."""

import os
import time

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from longrein.orchestrator.control import ControlCommand
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.state import Phase
from longrein.orchestrator.status import RUN_HEADER, Lifecycle, RunStatus, run_mark
from longrein.runtime.http import bearer, same_key
from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE, RunCommand, RunFolder


def control_app(run: RunFolder, handle: RunHandle, registry: CollectorRegistry) -> FastAPI:
    """Build the app that `longrein status`, `pause`, `resume`, `checkpoint` and `stop` call."""
    app = FastAPI(openapi_url=None)
    admin_key = run.admin_key()
    run_command = run.record().command

    async def respond(command: ControlCommand | None, request: Request) -> Response:
        mark = run_mark(run)
        if request.headers.get(RUN_HEADER, mark) != mark:  # A killed run had this port before.
            return Response("This is another run.", 410)
        if not same_key(bearer(request), admin_key):
            return Response(f"This needs the run's admin key. If it set {ADMIN_KEY_VARIABLE}, set that too.", 401)
        if command is not None:
            if run_command == "eval":
                message = "An evaluation has no steps. Ctrl-C stops it, and the same command goes on with it."
                return Response(message, 409)
            handle.control.request(command)
        return Response(msgspec.json.encode(_status(run_command, handle)), media_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        """Report the run's metrics for Prometheus. It needs no key."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    async def status(request: Request) -> Response:
        """Give the run's state and progress. Each command below answers with the same."""
        return await respond(None, request)

    @app.post("/pause")
    async def pause(request: Request) -> Response:
        """Take no more training steps until `/resume`."""
        return await respond("pause", request)

    @app.post("/resume")
    async def resume(request: Request) -> Response:
        """End a pause."""
        return await respond("resume", request)

    @app.post("/checkpoint")
    async def checkpoint(request: Request) -> Response:
        """Save a checkpoint, in a pause too."""
        return await respond("checkpoint", request)

    @app.post("/stop")
    async def stop(request: Request) -> Response:
        """End the run as its last step would."""
        return await respond("stop", request)

    return app


def _status(run_command: RunCommand, handle: RunHandle) -> RunStatus:
    state = handle.state
    return RunStatus(
        command=run_command,
        state=_lifecycle(handle),
        step=state.step,
        steps=state.steps or None,
        saved_step=state.saved_step,
        latest=state.latest,
        activity=state.description,
        step_seconds=time.monotonic() - state.step_began,
        running=state.running,
        seconds_left=state.seconds_left,
        saving=handle.control.save_requested or state.saves_in_progress > 0,
        pid=os.getpid(),
    )


def _lifecycle(handle: RunHandle) -> Lifecycle:
    if handle.control.stop_requested:
        return "stopping"
    if not handle.control.pause_requested:
        return "running"
    return "paused" if handle.state.phase is Phase.PAUSED else "pausing"
