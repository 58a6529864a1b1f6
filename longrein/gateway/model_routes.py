"""The routes that a harness calls, and the keys that open them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from longrein.core.errors import LongreinError, RequestError
from longrein.core.serving import bearer, unless_disconnected
from longrein.gateway.asks import Ask
from longrein.gateway.calls import Call, Gateway
from longrein.gateway.episodes import KEY_PREFIX, LiveEpisode
from longrein.gateway.protocols.chat_completions import ChatRequest
from longrein.gateway.protocols.completions import CompletionRequest
from longrein.gateway.wire import Reply, decode, error_body, read_body
from longrein.telemetry.logs import warn_once


class WireRequest(Protocol):
    __struct_fields__: ClassVar[tuple[str, ...]]

    def ask(self) -> Ask: ...

    async def respond(self, gateway: Gateway, call: Call, reply: Reply) -> None: ...


PROTOCOLS: dict[str, type[WireRequest]] = {"/v1/chat/completions": ChatRequest, "/v1/completions": CompletionRequest}


@dataclass(frozen=True)
class ModelRoutes:
    gateway: Gateway
    any_key: bool

    async def list_models(self, request: Request) -> Any:
        await self.episode(request)
        name, length = self.gateway.name, self.gateway.context_length
        model = {"id": name, "object": "model", "created": 0, "owned_by": "longrein", "max_model_len": length}
        return {"object": "list", "data": [model]}

    async def episode(self, request: Request) -> LiveEpisode | None:
        """The key's episode, or None where a call needs no such key."""
        key = request.path_params.get("key") or bearer(request)
        if episode := await self.gateway.episodes.with_key(key):
            return episode
        if key.startswith(KEY_PREFIX):
            raise RequestError("This key's episode has ended, or is on another gateway.", status=401)
        if not self.any_key:
            raise RequestError("Use the `api_key` that POST /episodes gives.", status=401, code="invalid_api_key")
        return None


@dataclass(frozen=True)
class ModelRoute:
    """One protocol's route, as a plain ASGI app, since it writes its reply itself."""

    routes: ModelRoutes
    shape: type[WireRequest]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), Reply(send)
        try:
            episode = await self.routes.episode(request)
            wire = self._decode(await read_body(request))
            ask = wire.ask()
            episode = episode or await self.routes.gateway.episodes.join(ask.prompt)
            reply.headers["x-longrein-episode"] = episode.record.id
            await unless_disconnected(request, self._respond(episode, wire, ask, reply))
        except ClientDisconnect:
            pass
        except LongreinError as error:
            status, problem = error_body(error)
            await (reply.events(problem, end=b"") if reply.streaming else reply.json(problem, status))

    def _decode(self, body: bytes) -> WireRequest:
        wire = decode(body, self.shape)
        # Refusing these would end most harnesses, each of which sends something that only one provider knows.
        for name, value in decode(body, dict[str, msgspec.Raw]).items():
            if name not in self.shape.__struct_fields__ and bytes(value) != b"null":
                warn_once(f"A request has the field {name!r:.80}, which is unknown here and has no effect.")
        return wire

    async def _respond(self, episode: LiveEpisode, wire: WireRequest, ask: Ask, reply: Reply) -> None:
        async with self.routes.gateway.call(episode, ask) as call:
            await wire.respond(self.routes.gateway, call, reply)
