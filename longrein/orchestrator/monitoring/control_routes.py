"""A live run's own routes: its metrics, its status, and the commands to pause, save or stop it."""

import os
import time
from functools import partial
from typing import get_args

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
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.add_route("/status", partial(respond, None))
    for command in get_args(ControlCommand):
        app.add_route(f"/{command}", partial(respond, command), ["POST"])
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
