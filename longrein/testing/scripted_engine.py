"""An engine with no model, whose replies a function decides. It is for checking harnesses and the gateway."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response

from longrein.engines.chunks import SampledToken, chunk_of, chunks_response


@dataclass(kw_only=True)
class EngineExchange:
    """One request as the engine saw it, and the tokens that it has given so far."""

    prompt: list[int]
    params: dict[str, Any]
    """The request's `sampling_params`."""
    output: list[SampledToken] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        """Whether the reply has reached its end."""
        return bool(self.output and self.output[-1].finish_reason)


EngineScript = Callable[[EngineExchange], list[int] | Awaitable[list[int]]]
"""A function that gives the ids of a reply, with the token that ends it."""


class _ScriptedBody(msgspec.Struct, kw_only=True):
    input_ids: list[int]
    sampling_params: dict[str, Any]
    top_logprobs_num: int = 0
    stream: bool = False


@dataclass
class ScriptedEngine:
    """A server with SGLang's `/generate`, which gives the script's tokens with made-up logprobs."""

    script: EngineScript
    decode: Callable[[list[int]], str]
    """Turns ids into text, for finding stop strings."""
    _: KW_ONLY
    context_length: int = 2**20
    version: int = 0
    """The weight version that the next token gets."""
    log: list[EngineExchange] = field(default_factory=list)
    """Every request so far."""
    running: int = 0
    """The number of replies under way."""

    def create_app(self) -> FastAPI:
        """Build the app, with the routes that a router needs."""
        app = FastAPI(openapi_url=None)
        app.post("/generate")(self._generate)
        app.get("/model_info")(lambda: {"weight_version": str(self.version)})
        app.get("/server_info")(lambda: {"max_req_input_len": self.context_length, "dtype": "float32"})
        return app

    async def _generate(self, request: Request) -> Response:
        body = msgspec.json.decode(await request.body(), type=_ScriptedBody)
        return await chunks_response(request, self._chunks(body), stream=body.stream)

    async def _chunks(self, body: _ScriptedBody) -> AsyncIterator[dict[str, Any]]:
        exchange = EngineExchange(prompt=body.input_ids, params=body.sampling_params)
        self.log.append(exchange)
        self.running += 1
        try:
            scripted = self.script(exchange)
            ids = await scripted if inspect.isawaitable(scripted) else scripted
            for _ in ids:
                await self._wait_for_token(exchange)
                self._add_token(exchange, ids, body.top_logprobs_num)
                if body.stream:
                    yield self._streamed_chunk(exchange)
                if exchange.finished:
                    break
        finally:
            self.running -= 1
        if not body.stream:
            yield chunk_of(len(exchange.prompt), 0, exchange.output, len(exchange.output))

    async def _wait_for_token(self, exchange: EngineExchange) -> None:
        await asyncio.sleep(0)  # Other replies get their turn.

    def _streamed_chunk(self, exchange: EngineExchange) -> dict[str, Any]:
        return chunk_of(len(exchange.prompt), 0, exchange.output, 1)

    def _add_token(self, exchange: EngineExchange, ids: list[int], alternatives: int) -> None:
        count = len(exchange.output) + 1
        token = ids[count - 1]
        logprob = -1 / (1 + (token + count) % 97)  # It depends on the token and its place, so a mix-up shows.
        sampled = SampledToken(
            token=token,
            logprob=logprob,
            alternatives=[(logprob - rank, token) for rank in range(alternatives)],
            version=str(self.version),
            finish_reason=self._finish_reason(exchange.params, ids, count),
        )
        exchange.output.append(sampled)

    def _finish_reason(self, params: dict[str, Any], ids: list[int], count: int) -> dict[str, Any] | None:
        """Say why the reply ends after `count` of the script's ids. Returns None if it goes on."""
        token = ids[count - 1]
        if token in params.get("stop_token_ids", ()):
            return {"type": "stop", "matched": token}
        for stop in params.get("stop", ()):
            if stop in self.decode(ids[:count]):
                return {"type": "stop", "matched": stop}
        if count in (len(ids), params["max_new_tokens"]):
            return {"type": "length", "length": count}
        return None
