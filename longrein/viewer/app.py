"""The page's files, and the routes that it reads. They are the page's own, and no public API."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles

from longrein.runtime.http import is_loopback, listen, serving, url_of
from longrein.trajectories import listing
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import LongreinError, RequestError
from longrein.viewer import episodes, metrics, settings, timeline
from longrein.viewer.access import KEY_VARIABLE, Guard
from longrein.viewer.runs import RunFinder, change_status


async def view(paths: Sequence[Path], host: str, port: int, on_ready: Callable[[str, int], None]) -> None:
    """Serve the viewer until cancelled. `on_ready` gets the address to open, and the number of runs."""
    runs = RunFinder(paths)
    with listen(host, port) as listener:
        key = os.environ.get(KEY_VARIABLE) or None
        if key is None and not is_loopback(listener):
            key = secrets.token_urlsafe(24)
        bound_port = listener.getsockname()[1]
        async with serving(create_app(runs, Guard(key, bound_port)), listener):
            on_ready(_address_to_open(listener, key), len(runs.find()))
            await asyncio.Event().wait()


def _address_to_open(listener: socket.socket, key: str | None) -> str:
    host, port = listener.getsockname()[:2]
    url = f"http://{socket.gethostname()}:{port}" if host in ("0.0.0.0", "::") else url_of(listener)
    if key is None:
        return f"{url}/"
    return f"{url}/?key={quote(key, safe='')}"


def create_app(runs: RunFinder, guard: Guard) -> FastAPI:
    """Build the app that serves the page and its routes."""
    app = FastAPI(openapi_url=None)
    app.middleware("http")(guard)
    for kind in (LongreinError, OSError, msgspec.DecodeError, RequestValidationError):
        app.add_exception_handler(kind, _explain)

    @app.get("/api/runs")
    def list_runs() -> Response:
        return _json([change_status(name, run) for name, run in runs.find().items()])

    @app.get("/api/overview")
    def run_overview(run: str) -> Response:
        return _json(metrics.overview(runs.named(run)))

    @app.get("/api/series")
    def run_series(run: str) -> Response:
        return _json(metrics.series(runs.named(run)))

    @app.get("/api/differences")
    def differing_settings(names: str) -> Response:
        chosen = msgspec.json.decode(names, type=list[str])
        return _json(settings.differences({name: runs.named(name) for name in chosen}))

    @app.get("/api/episodes")
    def list_episodes(request: Request, run: str, after: str = "null") -> Response:
        query = _query_in(request)
        with Trajectories.in_folder(runs.named(run).trajectories, briefly=True) as stored:
            return _json(listing.page(stored, query, msgspec.json.decode(after, type=listing.Cursor | None)))

    @app.get("/api/count")
    def count_episodes(request: Request, run: str) -> Response:
        with Trajectories.in_folder(runs.named(run).trajectories, briefly=True) as stored:
            return _json(listing.count_filtered(stored, _query_in(request)))

    @app.get("/api/task")
    def task_rewards(run: str, task: str) -> Response:
        with Trajectories.in_folder(runs.named(run).trajectories, briefly=True) as stored:
            return _json(listing.rewards_by_version(stored, task))

    @app.get("/api/episode")
    def one_episode(run: str, id: str) -> Response:
        return _json(episodes.conversation(runs.named(run), id))

    @app.get("/api/tokens")
    def branch_tokens(run: str, id: str, branch: int) -> Response:
        return _json(episodes.tokens(runs.named(run), id, branch))

    @app.get("/api/timeline")
    def run_timeline(run: str, start: float | None = None, end: float | None = None) -> Response:
        return _json(timeline.window(runs.named(run), start, end))

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _query_in(request: Request) -> listing.Query:
    fields = {name: value for name, value in request.query_params.items() if name not in ("run", "after")}
    return msgspec.convert(fields, listing.Query, strict=False)


def _json(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _explain(_: Request, error: Exception) -> Response:
    """Answer with the error as plain text, which the page shows."""
    if isinstance(error, RequestValidationError):
        problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return PlainTextResponse(f"This address has a mistake in it: {problems}.", status_code=400)
    if isinstance(error, msgspec.DecodeError):
        return PlainTextResponse(f"This address has a mistake in it: {error}.", status_code=400)
    return PlainTextResponse(str(error), status_code=error.status if isinstance(error, RequestError) else 500)
