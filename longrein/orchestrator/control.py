"""A live run's own routes: its metrics, its status, and orders to pause, save or stop."""

import os
import time
from functools import partial
from typing import Literal, get_args

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from longrein.orchestrator.state import Progress
from longrein.orchestrator.status import RUN_HEADER, ControlCommand, RunStatus, run_mark
from longrein.runtime.http import bearer, same_key
from longrein.runtime.run_folder import ADMIN_KEY_VARIABLE, RunFolder


def control_app(run: RunFolder, progress: Progress, registry: CollectorRegistry) -> FastAPI:
    app, key, command = FastAPI(openapi_url=None), run.admin_key(), run.record().command

    async def answer(order: ControlCommand | None, request: Request) -> Response:
        if request.headers.get(RUN_HEADER, own := run_mark(run)) != own:  # A killed run had this port before.
            return Response("This is another run.", 410)
        if not same_key(bearer(request), key):
            return Response(f"This needs the run's admin key. If it set {ADMIN_KEY_VARIABLE}, set that too.", 401)
        if order and command == "eval":
            return Response("An evaluation has no steps. Ctrl-C stops it, and the same command goes on with it.", 409)
        if order:
            progress.order(order)
        return Response(msgspec.json.encode(_status(command, progress)), media_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.add_route("/status", partial(answer, None))
    for order in get_args(ControlCommand):
        app.add_route(f"/{order}", partial(answer, order), ["POST"])
    return app


def _status(command: str, progress: Progress) -> RunStatus:
    state: Literal["running", "pausing", "paused", "stopping"] = "running"
    if "stop" in progress.wanted:
        state = "stopping"
    elif progress.pausing:
        state = "paused" if progress.paused else "pausing"
    return RunStatus(
        command,
        state,
        progress.step,
        progress.steps or None,
        progress.saved_step,
        progress.latest,
        activity=progress.doing,
        step_seconds=time.monotonic() - progress.step_began,
        running=progress.running,
        seconds_left=progress.seconds_left,
        saving="save" in progress.wanted or progress.saving > 0,
        pid=os.getpid(),
    )
