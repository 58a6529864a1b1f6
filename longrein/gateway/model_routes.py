"""The routes that a harness calls, and the keys that open them."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from longrein.engines.generation import Generation
from longrein.gateway.completion import Call, Gateway
from longrein.gateway.conversation_routes import ConversationRoutes
from longrein.gateway.episodes import KEY_PREFIX, Lookup
from longrein.gateway.http_response import Reply
from longrein.gateway.limits import Load
from longrein.gateway.policies import ServedPolicy
from longrein.gateway.protocols import anthropic, chat_completions, completions, gemini, models, responses
from longrein.gateway.protocols.protocol import Head, WireProtocol, Writer
from longrein.gateway.request_body import read_body, status_of
from longrein.gateway.sessions import LiveEpisode
from longrein.redaction.masking import masked_request
from longrein.runtime.http import bearer, could_be_web_page, unless_disconnected
from longrein.telemetry.logs import warn_once
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Conversation, Part
from longrein.types.side_calls import is_side_call

_GEMINI = "/{version}/models/{model:path}"
_GEMINI_CALL = f"{_GEMINI}:{{action}}"
"""Routed last, since it also matches countTokens."""
_COUNTING: dict[str, tuple[WireProtocol, Callable[[int], Any]]] = {
    "/v1/responses/input_tokens": (responses, responses.token_count),
    "/v1/messages/count_tokens": (anthropic, anthropic.token_count),
    f"{_GEMINI}:countTokens": (gemini, gemini.token_count),
}
_CALLING: dict[str, WireProtocol] = {
    "/v1/chat/completions": chat_completions,
    "/v1/completions": completions,
    "/v1/responses": responses,
    "/v1/messages": anthropic,
}


@dataclass(frozen=True)
class ModelRoutes:
    gateway: Gateway
    any_key: bool

    def routes(self) -> Iterator[Route]:
        for prefix in ("", "/e/{key}"):
            for path, dialect in _CALLING.items():
                yield Route(prefix + path, _CallRoute(self, path, dialect), methods=["POST"])
            for path, (dialect, count) in _COUNTING.items():
                yield Route(prefix + path, _CountRoute(self, path, dialect, count), methods=["POST"])
            yield Route(prefix + _GEMINI_CALL, _CallRoute(self, _GEMINI_CALL, gemini), methods=["POST"])
            for path in ("/v1/models", "/v1beta/models"):
                yield Route(prefix + path, self._models)
                yield Route(prefix + path + "/{model:path}", self._models)
            yield from ConversationRoutes(self.gateway.episodes, self._admit).routes(prefix)

    async def episode(self, request: Request) -> LiveEpisode | None:
        """The key's episode, or None where a call needs no such key."""
        headers = request.headers
        given = [
            request.path_params.get("key"),
            bearer(request),
            headers.get("x-api-key"),
            headers.get("x-goog-api-key"),
        ]
        # A client may send a provider's key as well as ours.
        ours = (key for key in (*given, request.query_params.get("key")) if key and key.startswith(KEY_PREFIX))
        if key := next(ours, None):
            if episode := await self.gateway.episodes.with_key(key):
                return episode
            raise RequestError("This key's episode has ended, or is on another gateway.", status=401)
        if not self.any_key:
            raise RequestError("Use the `api_key` that POST /episodes gives.", status=401, code="invalid_api_key")
        if could_be_web_page(request):
            raise RequestError(
                "A web page could have sent this request, as it has an Origin header or its Host is not localhost. "
                "Such a request needs the `api_key` that POST /episodes gives.",
                status=403,
            )
        return None

    async def _admit(self, request: Request) -> tuple[LiveEpisode | None, bytes]:
        """The key's episode and the request's body, for a route that answers at once."""
        episode = await self.episode(request)
        load = episode.load if episode else Load()
        with load.counting(request) as counted:
            return episode, await _read_without_keys(counted)

    async def _models(self, request: Request) -> JSONResponse:
        """The list of models, or the one that the path names."""
        policies = self.gateway.policies
        try:
            await self.episode(request)
            if name := request.path_params.get("model"):
                return JSONResponse(models.described(await policies.find(name)))
            return JSONResponse(models.listed(policies.listed))
        except RequestError as error:
            return JSONResponse(models.error_body(error, request.url.path, request.headers), error.status)


@dataclass(frozen=True)
class _CallRoute:
    """One protocol's route, as a plain ASGI app, since it writes its reply itself."""

    routes: ModelRoutes
    path: str
    dialect: WireProtocol

    @property
    def label(self) -> str:
        return self.path.replace(_GEMINI, "/v1beta/models/MODEL").replace("{action}", "generateContent")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), Reply(send)
        self.routes.gateway.metrics.requests.labels(self.label).inc()
        try:
            episode = await self.routes.episode(request)
            load = episode.load if episode else Load()
            with load.counting(request) as counted:
                await self.answer(counted, episode, reply)
        except ClientDisconnect:
            pass
        except LongreinError as error:
            await reply.json(self.dialect.error_body(error), status_of(error))

    async def answer(self, request: Request, episode: LiveEpisode | None, reply: Reply) -> None:
        gateway = self.routes.gateway
        lookup = Lookup(gateway.episodes, episode)
        address = {**request.query_params, **request.path_params}
        wire = self.dialect.read(await _read_without_keys(request), address, lookup.recall)
        ask, name = wire.ask(), str(wire.model or "")
        episode = lookup.episode or await gateway.episodes.join(await gateway.policies.find(name), ask)
        ask = episode.completed(ask)
        if (rules := episode.record.settings.side_calls) and isinstance(ask.prompt, Conversation):
            ask = dataclasses.replace(ask, side=is_side_call(rules, ask.prompt, str(wire.model), request.headers))
        policy = await self._policy(episode, name, side=ask.side)
        head = Head(episode.new_call_id(), policy.name, policy.model.vocabulary, episode.kept)
        reply.headers["x-longrein-episode"] = episode.record.id
        respond, writer = self._stream if wire.stream else self._plain, wire.writer(head)
        del wire  # A thousand calls may be waiting, each with its whole history.
        await unless_disconnected(request, respond(gateway.call(episode, policy, head.call, ask), writer, reply))

    async def _policy(self, episode: LiveEpisode, name: str, *, side: bool) -> ServedPolicy:
        policies, episode.unknown_model_error = self.routes.gateway.policies, None
        try:
            return await policies.find(episode.record.settings.model or name)
        except RequestError as error:
            if side:  # A rule may know a side call by the very name that it asks for.
                return policies.listed[0]
            episode.unknown_model_error = str(error)
            warn_once(f"A call was refused. {error}")  # A harness may swallow the error, and be scored all the same.
            raise

    async def _plain(self, calling: AbstractAsyncContextManager[Call], writer: Writer, reply: Reply) -> None:
        async with calling as call:
            with reply.kept_alive(None):
                answers = await self.routes.gateway.answer(call)
            await reply.json(writer.whole(answers))

    async def _stream(self, calling: AbstractAsyncContextManager[Call], writer: Writer, reply: Reply) -> None:
        async def send(index: int, parts: list[Part], generation: Generation) -> None:
            await reply.write(writer.pieces(index, parts, generation))

        try:
            async with calling as call:
                await reply.start_events()
                await reply.write(writer.opening(len(call.prompt.ids)))
                with reply.kept_alive(writer.keep_alive):
                    answers = await self.routes.gateway.answer(call, send)
                await reply.write(writer.closing(answers), last=True)
        except LongreinError as error:
            if not reply.started:
                raise
            await reply.write(writer.failure(error), last=True)


async def _read_without_keys(request: Request) -> bytes:
    """Keys go before anything reads the request, so what is stored is still exactly what the model saw."""
    body, settings = masked_request(await read_body(request))
    for setting in settings:
        warn_once(
            f"An agent sent the model a key from {setting}, and the model saw <not stored> in its place. If that is "
            "no key, name its setting or variable in secrets.show."
        )
    return body


@dataclass(frozen=True)
class _CountRoute(_CallRoute):
    count: Callable[[int], Any]

    async def answer(self, request: Request, episode: LiveEpisode | None, reply: Reply) -> None:
        gateway = self.routes.gateway
        lookup = Lookup(gateway.episodes, episode)
        wire = self.dialect.read(await _read_without_keys(request), request.path_params, lookup.recall)
        name = (episode and episode.record.settings.model) or str(wire.model or "")
        ask, policy = wire.ask(), await gateway.policies.find(name)
        episode = lookup.episode or await gateway.episodes.continued(policy, ask) or gateway.episodes.unstored()
        await reply.json(self.count(await gateway.count_tokens(episode, policy, episode.completed(ask))))
