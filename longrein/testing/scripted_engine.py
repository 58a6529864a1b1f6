"""An engine with no model, whose replies a function decides. For checking harnesses and the gateway."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from longrein.engines.chunks import Sampled, chunk_of
from longrein.runtime.http import unless_disconnected


@dataclass
class Exchange:
    """One request, as the engine saw it."""

    prompt: list[int]
    params: dict[str, Any]
    output: list[Sampled] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return bool(self.output and self.output[-1].finish_reason)


Script = Callable[[Exchange], list[int] | Awaitable[list[int]]]
"""Gives the ids of a reply, with the token that ends it."""


class _Request(msgspec.Struct):
    input_ids: list[int]
    sampling_params: dict[str, Any]
    top_logprobs_num: int = 0
    stream: bool = False


@dataclass
class ScriptedEngine:
    script: Script
    decode: Callable[[list[int]], str]
    """For finding stop strings."""
    context_length: int = 2**20
    version: int = 0
    incremental: bool = True
    before_token: Callable[[Exchange], Awaitable[None]] | None = None
    """Can slow a reply, stall it, or change `version` in the middle of it."""
    queue_full: int = 0
    """How many requests to turn away, as SGLang does beyond --max-queued-requests."""
    log: list[Exchange] = field(default_factory=list)
    running: int = 0

    def create_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.post("/generate")(self._generate)
        app.get("/model_info")(lambda: {"weight_version": str(self.version)})
        app.get("/server_info")(lambda: {"max_req_input_len": self.context_length, "dtype": "float32"})
        return app

    async def _generate(self, request: Request) -> Response:
        body = msgspec.json.decode(await request.body(), type=_Request)
        chunks = self._chunks(body)
        if body.stream:
            events = (b"data: %s\n\n" % msgspec.json.encode(chunk) async for chunk in chunks)
            return StreamingResponse(events, media_type="text/event-stream")
        whole = await unless_disconnected(request, anext(chunks))
        return Response(msgspec.json.encode(whole), media_type="application/json")

    async def _chunks(self, body: _Request) -> AsyncIterator[dict[str, Any]]:
        if self.queue_full:
            self.queue_full -= 1
            yield {
                "meta_info": {"finish_reason": {"type": "abort", "status_code": 503, "message": "The queue is full."}}
            }
            return
        exchange = Exchange(body.input_ids, body.sampling_params)
        self.log.append(exchange)
        self.running += 1
        try:
            ids = self.script(exchange)
            ids = await ids if inspect.isawaitable(ids) else ids
            for count, token in enumerate(ids, 1):
                await (self.before_token(exchange) if self.before_token else asyncio.sleep(0))
                logprob, reason = -1 / (1 + (token + count) % 97), self._finish_reason(exchange, ids, count)
                alternatives = [(logprob - rank, token) for rank in range(body.top_logprobs_num)]
                exchange.output.append(Sampled(token, logprob, alternatives, str(self.version), reason))
                if reason and not body.stream:
                    break
                if body.stream:
                    yield chunk_of(len(exchange.prompt), 0, exchange.output, 1 if self.incremental else count)
                if reason:
                    return
        finally:
            self.running -= 1
        yield chunk_of(len(exchange.prompt), 0, exchange.output, len(exchange.output))

    def _finish_reason(self, exchange: Exchange, ids: list[int], count: int) -> dict[str, Any] | None:
        params, token = exchange.params, ids[count - 1]
        if token in params.get("stop_token_ids", ()):
            return {"type": "stop", "matched": token}
        if stop := next((stop for stop in params.get("stop", ()) if stop in self.decode(ids[:count])), None):
            return {"type": "stop", "matched": stop}
        return {"type": "length", "length": count} if count in (len(ids), params["max_new_tokens"]) else None
