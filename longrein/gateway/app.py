"""The gateway's routes, and who may call each."""

import asyncio
import math
import re
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from longrein.engines.clients.hosted import require_litellm
from longrein.gateway.completion import Gateway
from longrein.gateway.model_routes import ModelRoutes
from longrein.gateway.policies import Policies
from longrein.gateway.protocols.openai import error_body
from longrein.gateway.request_body import read_json, status_of
from longrein.runtime.http import bearer, same_key
from longrein.types.episodes import EpisodeRecord, EpisodeSettings, Outcome
from longrein.types.errors import LongreinError, RequestError, suggest


class _Reward(msgspec.Struct, forbid_unknown_fields=True):
    reward: float
    choice: int = 0


def create_app(gateway: Gateway, *, admin_key: str | None, any_key: bool = False) -> FastAPI:
    """With no `admin_key` it has the model routes alone, as a sandbox sees it. `any_key` lets anyone call those."""
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(LongreinError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    app.routes.extend(ModelRoutes(gateway, any_key).routes())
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


def _episode_routes(gateway: Gateway, admin_key: str) -> APIRouter:
    async def check_key(request: Request) -> None:
        if not same_key(bearer(request), admin_key):
            raise RequestError(
                "This route needs the admin key as a bearer token. It is LONGREIN_ADMIN_KEY if that was set, and "
                "otherwise in the run folder's `admin.key`.",
                status=401,
            )

    router, episodes = APIRouter(dependencies=[Depends(check_key)]), gateway.episodes

    def summary(record: EpisodeRecord) -> dict[str, Any]:
        live = episodes.live.get(record.id)
        return {**record.summary(), "model_seconds": live and live.model_seconds}

    @router.post("/episodes")
    async def open_episode(request: Request) -> Response:
        settings = await read_json(request, EpisodeSettings)
        if settings.side_model:
            require_litellm(settings.side_model)
        if settings.model is not None:
            await gateway.policies.find(settings.model)
        episode, key = await episodes.open(settings)
        root = request.base_url.replace(scheme=request.headers.get("x-forwarded-proto", "http"))
        return _json({"id": episode.record.id, "api_key": key, "base_url": f"{root}v1"})

    @router.get("/episodes/{episode_id}/status")
    async def read_status(episode_id: str) -> Response:
        return _json(summary(await episodes.get(episode_id)))

    @router.post("/episodes/{episode_id}/close")
    async def close_episode(episode_id: str) -> Response:
        live, record = episodes.live.get(episode_id), await episodes.close(episode_id)
        await asyncio.sleep(0)  # For the calls that were cut to mark their turns as not delivered.
        turns = [turn.summary() for turn in (await episodes.tree(episode_id)).turns]
        known_while_open = "refusal", "unanswered_seconds", "model_seconds"
        ending = {key: live and getattr(live, key) for key in known_while_open}
        ending |= {"misnamed": live and live.unknown_model_error, "overtaken": live and live.other_call_answered}
        return _json({**summary(record), "turns": turns, **ending})

    @router.get("/episodes/{episode_id}/turns/{number:int}")
    async def read_turn(episode_id: str, number: int) -> Response:
        if number >= len((tree := await episodes.tree(episode_id)).turns):
            raise RequestError(f"There is no turn {number} of the episode {episode_id!r}.", status=404)
        turn, tokens = tree.turns[number], []
        messages = [message.as_chat() for message in (*tree.conversation(turn).messages, turn.reply)]
        if not turn.hosted:
            spelled = (await gateway.policies.find(turn.policy)).model.vocabulary.token_bytes
            tokens = [spelled(token).decode(errors="replace") for token in turn.sampled.tolist()]
        return _json({"messages": messages, "tokens": tokens})

    @router.post("/episodes/{episode_id}/finish")
    async def finish_episode(episode_id: str, request: Request) -> Response:
        outcome = await read_json(request, Outcome)
        if (outcome.reward is None) == (outcome.fault is None) or not math.isfinite(outcome.reward or 0):
            raise RequestError('Give either a "reward", which is a number, or a "fault", which is its cause.')
        for name in outcome.policy_rewards:
            await _check_policy(gateway.policies, name)
        return _json(summary(await episodes.finish(episode_id, outcome)))

    @router.post("/completions/{completion_id}/reward")
    async def reward_completion(completion_id: str, request: Request) -> Response:
        given, call_id = await read_json(request, _Reward), re.split("[-_]", completion_id)[-1]
        return _json(summary(await episodes.reward_call(call_id, given.choice, given.reward)))

    @router.get("/episodes/{episode_id}")
    async def read_episode(episode_id: str) -> Response:
        record = await episodes.get(episode_id)
        return _json(summary(record) | await episodes.shard.read(lambda s: s.tree(episode_id).describe(record)))

    return router


async def _check_policy(policies: Policies, name: str) -> None:
    with suppress(RequestError):
        if (await policies.find(name)).id == name:
            return
    known = [policy.id for policy in policies.listed]
    raise RequestError(f"policy_rewards has {name!r}, which is no policy here. {suggest(name, known)}")


def _json(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    assert isinstance(error, LongreinError)
    return _json(error_body(error), status_of(error))
