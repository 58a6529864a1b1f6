"""The routes that a harness calls."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from longrein.engines.generation import Generation
from longrein.gateway.access import ModelAccess, load_of, read_masked_body
from longrein.gateway.completion import Gateway, ModelCall
from longrein.gateway.conversation_routes import ConversationRoutes
from longrein.gateway.episodes import StateLookup
from longrein.gateway.http_response import ResponseStream
from longrein.gateway.protocols import anthropic, chat_completions, completions, gemini, models, responses
from longrein.gateway.protocols.protocol import ReplyContext, ReplyWriter, WireProtocol
from longrein.gateway.request_body import status_of
from longrein.gateway.sessions import LiveEpisode
from longrein.runtime.http import unless_disconnected
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Conversation, Part
from longrein.types.side_calls import is_side_call

_GEMINI = "/{version}/models/{model:path}"
_COUNTING_ROUTES: dict[str, tuple[WireProtocol, Callable[[int], Any]]] = {
    "/v1/responses/input_tokens": (responses, responses.token_count),
    "/v1/messages/count_tokens": (anthropic, anthropic.token_count),
    f"{_GEMINI}:countTokens": (gemini, gemini.token_count),
}
_COMPLETION_ROUTES: dict[str, WireProtocol] = {
    "/v1/chat/completions": chat_completions,
    "/v1/completions": completions,
    "/v1/responses": responses,
    "/v1/messages": anthropic,
}


def model_routes(gateway: Gateway, *, any_key: bool) -> Iterator[Route]:
    """List the routes twice: plain, and under `/e/KEY` for a harness that cannot set a key."""
    access = ModelAccess(episodes=gateway.episodes, any_key=any_key)

    def completion_route(prefix: str, path: str, protocol: WireProtocol) -> Route:
        app = _CompletionRoute(gateway=gateway, access=access, path=path, protocol=protocol)
        return Route(prefix + path, app, methods=["POST"])

    async def describe_models(http: Request) -> JSONResponse:
        """List the policies, or describe the one that the path names."""
        try:
            await access.authenticate(http)
            if name := http.path_params.get("model"):
                return JSONResponse(models.describe(await gateway.policies.find(name)))
            return JSONResponse(models.describe_all(gateway.policies.listed))
        except RequestError as error:
            return JSONResponse(models.error_body(error, http.url.path, http.headers), error.status)

    for prefix in ("", "/e/{key}"):
        for path, protocol in _COMPLETION_ROUTES.items():
            yield completion_route(prefix, path, protocol)
        for path, (protocol, count_body) in _COUNTING_ROUTES.items():
            app = _CountingRoute(gateway=gateway, access=access, path=path, protocol=protocol, count_body=count_body)
            yield Route(prefix + path, app, methods=["POST"])
        yield completion_route(prefix, _GEMINI + ":{action}", gemini)  # After countTokens, which it also matches.
        for path in ("/v1/models", "/v1beta/models"):
            yield Route(prefix + path, describe_models)
            yield Route(prefix + path + "/{model:path}", describe_models)
        yield from ConversationRoutes(access).routes(prefix)


@dataclass(frozen=True, kw_only=True)
class _ProtocolRoute(ABC):
    """A route of one wire protocol. It is a plain ASGI app, since it writes its response itself."""

    gateway: Gateway
    access: ModelAccess
    path: str
    protocol: WireProtocol

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        response = ResponseStream(send)
        label = self.path.replace(_GEMINI, "/v1beta/models/MODEL").replace("{action}", "generateContent")
        self.gateway.metrics.requests.labels(label).inc()
        try:
            episode = await self.access.authenticate(http)
            with load_of(episode).counting(http) as counted:
                await self.respond(counted, episode, response)
        except LongreinError as error:
            await response.json(self.protocol.error_body(error), status_of(error))

    @abstractmethod
    async def respond(self, http: Request, episode: LiveEpisode | None, response: ResponseStream) -> None:
        """Answer a request. `episode` is that of its key, or None if it has none."""


class _CompletionRoute(_ProtocolRoute):
    """Call the model in this provider's protocol, and record the reply as a turn of the key's episode."""

    async def respond(self, http: Request, episode: LiveEpisode | None, response: ResponseStream) -> None:
        """Take one call through the gateway."""
        gateway = self.gateway

        # Translate the request from its wire protocol.
        lookup = StateLookup(gateway.episodes, episode)
        parameters = {**http.query_params, **http.path_params}
        wire = self.protocol.read(await read_masked_body(http), parameters, lookup.recall)
        request = wire.to_request()
        model_name = str(wire.model or "")

        # Find its episode, and the policy that is to answer.
        episode = lookup.episode or await gateway.episodes.join(await gateway.policies.find(model_name), request)
        request = episode.with_previous_call(request)
        side_rules = episode.record.settings.side_calls
        if side_rules and isinstance(request.prompt, Conversation):
            side = is_side_call(side_rules, request.prompt, str(wire.model), http.headers)
            request = dataclasses.replace(request, side=side)
        policy = await gateway.choose_policy(episode, model_name, side=request.side)

        # Build the prompt, sample and store the turn, and translate the reply back.
        call_id = episode.new_call_id()
        state = episode.conversation_state
        writer = wire.writer(
            ReplyContext(call_id=call_id, model=policy.name, vocabulary=policy.vocabulary, state=state)
        )
        send = self._send_stream if wire.stream else self._send_whole
        del wire  # A thousand calls may be waiting, each with its whole history.
        response.headers["x-longrein-episode"] = episode.record.id
        await unless_disconnected(http, send(gateway.call(call_id, episode, policy, request), writer, response))

    async def _send_whole(
        self, calling: AbstractAsyncContextManager[ModelCall], writer: ReplyWriter, response: ResponseStream
    ) -> None:
        async with calling as call:
            with response.kept_alive(None):
                results = await self.gateway.complete(call)
            await response.json(writer.whole(results))

    async def _send_stream(
        self, calling: AbstractAsyncContextManager[ModelCall], writer: ReplyWriter, response: ResponseStream
    ) -> None:
        async def send_parts(choice: int, parts: list[Part], generation: Generation) -> None:
            await response.write(writer.pieces(choice, parts, generation))

        try:
            async with calling as call:
                await response.start_events()
                await response.write(writer.opening(len(call.prompt.ids)))
                with response.kept_alive(writer.keep_alive):
                    results = await self.gateway.complete(call, send_parts)
                await response.write(writer.closing(results), last=True)
        except LongreinError as error:
            if not response.started:
                raise
            await response.write(writer.failure(error), last=True)


@dataclass(frozen=True, kw_only=True)
class _CountingRoute(_ProtocolRoute):
    """Count the tokens of a request's prompt. Nothing is sampled or stored."""

    count_body: Callable[[int], Any]
    """A function that puts a number of tokens in the protocol's words."""

    async def respond(self, http: Request, episode: LiveEpisode | None, response: ResponseStream) -> None:
        episodes = self.gateway.episodes
        lookup = StateLookup(episodes, episode)
        wire = self.protocol.read(await read_masked_body(http), http.path_params, lookup.recall)
        request = wire.to_request()
        episode_model = episode.record.settings.model if episode else None
        policy = await self.gateway.policies.find(episode_model or str(wire.model or ""))
        episode = lookup.episode or await episodes.continued_by(policy, request) or episodes.unstored()
        tokens = await episode.session(policy).count_tokens(episode.with_previous_call(request))
        await response.json(self.count_body(tokens))
