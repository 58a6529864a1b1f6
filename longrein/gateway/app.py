"""The gateway's routes, and who may call each."""

import math
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from longrein.core.episodes import Episode, EpisodeSettings, Outcome
from longrein.core.errors import LongreinError, RequestError
from longrein.core.serving import bearer, same_key, unless_disconnected
from longrein.gateway.calls import Gateway
from longrein.gateway.chat_completions import ChatRequest, complete
from longrein.gateway.episodes import KEY_PREFIX, LiveEpisode
from longrein.gateway.wire import Reply, error_body, read_json


def create_app(gateway: Gateway, *, admin_key: str | None, any_key: bool = False) -> FastAPI:
    """With no `admin_key` it has the model routes alone, as a sandbox sees it. `any_key` lets anyone call those."""
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(LongreinError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    model = _ModelRoutes(gateway, any_key)
    for prefix in ("", "/e/{key}"):
        app.routes.append(Route(f"{prefix}/v1/chat/completions", model, methods=["POST"]))
        app.get(f"{prefix}/v1/models")(model.list_models)
    if admin_key is None:
        return app
    app.include_router(_episode_routes(gateway, admin_key))
    gateway.metrics.episodes.set_function(lambda: len(gateway.episodes.live))

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _ModelRoutes:
    def __init__(self, gateway: Gateway, any_key: bool) -> None:
        self._gateway = gateway
        self._any_key = any_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), Reply(send)
        try:
            episode = await self._episode(request)
            body = await read_json(request, ChatRequest)
            conversation = body.conversation()
            episode = episode or await self._gateway.episodes.join(conversation)
            reply.headers["x-longrein-episode"] = episode.record.id
            await unless_disconnected(request, complete(self._gateway, episode, body, conversation, reply))
        except ClientDisconnect:
            pass
        except LongreinError as error:
            status, problem = error_body(error)
            await (reply.events(problem, end=b"") if reply.streaming else reply.json(problem, status))

    async def list_models(self, request: Request) -> Response:
        await self._episode(request)
        name, length = self._gateway.name, self._gateway.context_length
        model = {"id": name, "object": "model", "created": 0, "owned_by": "longrein", "max_model_len": length}
        return _json({"object": "list", "data": [model]})

    async def _episode(self, request: Request) -> LiveEpisode | None:
        """The key's episode, or None where a call needs no such key."""
        key = request.path_params.get("key") or bearer(request)
        if episode := await self._gateway.episodes.with_key(key):
            return episode
        if key.startswith(KEY_PREFIX):
            raise RequestError("This key's episode has ended, or is on another gateway.", status=401)
        if not self._any_key:
            raise RequestError("Use the `api_key` that POST /episodes gives.", status=401, code="invalid_api_key")
        return None


def _episode_routes(gateway: Gateway, admin_key: str) -> APIRouter:
    async def check_key(request: Request) -> None:
        if not same_key(bearer(request), admin_key):
            raise RequestError(
                "This route needs the admin key as a bearer token. It is LONGREIN_ADMIN_KEY if that was set, and "
                "otherwise in the run folder's `admin.key`.",
                status=401,
            )

    router, episodes = APIRouter(dependencies=[Depends(check_key)]), gateway.episodes

    def summary(record: Episode) -> dict[str, Any]:
        live = episodes.live.get(record.id)
        return {**record.summary(), "model_seconds": live and live.model_seconds}

    @router.post("/episodes")
    async def open_episode(request: Request) -> Response:
        episode, key = await episodes.open(await read_json(request, EpisodeSettings))
        return _json({"id": episode.record.id, "api_key": key, "base_url": f"{request.base_url}v1"})

    @router.get("/episodes/{episode_id}/status")
    async def read_status(episode_id: str) -> Response:
        return _json(summary(await episodes.get(episode_id)))

    @router.post("/episodes/{episode_id}/close")
    async def close_episode(episode_id: str) -> Response:
        record = await episodes.close(episode_id)
        tree = await episodes.shard.read(lambda stored: stored.tree(episode_id))
        return _json({**summary(record), "turns": [turn.summary() for turn in tree.turns]})

    @router.post("/episodes/{episode_id}/finish")
    async def finish_episode(episode_id: str, request: Request) -> Response:
        outcome = await read_json(request, Outcome)
        if (outcome.reward is None) == (outcome.fault is None) or not math.isfinite(outcome.reward or 0):
            raise RequestError('Give either a "reward", which is a number, or a "fault", which is its cause.')
        if outcome.turn_rewards:
            turns = len((await episodes.shard.read(lambda stored: stored.tree(episode_id))).turns)
            if unknown := outcome.turn_rewards.keys() - range(turns):
                raise RequestError(f"There is no turn {min(unknown)}: this episode has {turns}, counted from 0.")
        return _json(summary(await episodes.finish(episode_id, outcome)))

    @router.get("/episodes/{episode_id}")
    async def read_episode(episode_id: str) -> Response:
        record = await episodes.get(episode_id)
        return _json(summary(record) | await episodes.shard.read(lambda s: s.tree(episode_id).describe(record)))

    return router


def _json(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    assert isinstance(error, LongreinError)
    status, body = error_body(error)
    return _json(body, status)
