"""The one client for every engine: the part of SGLang's HTTP API that we use."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import orjson

from longrein.core.errors import Fault, RequestError
from longrein.core.turns import FinishReason, Ids, Sampling
from longrein.telemetry.logs import warn_once

FLUSH_SECONDS = 0.02
"""Streamed tokens are passed on in batches, at most this long after they arrive."""
SILENCE_SECONDS = 1800
"""An engine that says nothing for this long has failed."""


@dataclass
class Generation:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[list[tuple[float, int]]] = field(default_factory=list)
    """For each token, the likeliest (logprob, id) pairs, if they were asked for."""
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0


@dataclass(frozen=True)
class EngineInfo:
    context_length: int
    """The most tokens that a prompt and its reply can have together."""
    dtype: str
    version: int


class _Busy(Fault):
    """The engine's queue is full."""


class _Span(msgspec.Struct):
    version: str
    start: int
    end: int


class _Meta(msgspec.Struct):
    completion_tokens: int = 0
    cached_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, Any]] = []
    output_top_logprobs: list[list[tuple[float, int, Any]]] = []
    finish_reason: dict[str, Any] | None = None
    weight_versions: list[_Span] = []


class _Chunk(msgspec.Struct):
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def engine_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Idle connections are dropped before SGLang does so, at 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS),
    )


class EngineClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str = "") -> None:
        self.url = url.rstrip("/")
        self.adapter: tuple[str, int] | None = None
        """The name and version of the LoRA adapter that new requests use. A reply ends on the one it began with."""
        self._session = session
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"

    async def generate(
        self,
        prompt: Ids,
        sampling: Sampling,
        stop_ids: list[int],
        *,
        alternatives: int = 0,
        on_tokens: Callable[[Generation], Awaitable[None]] | None = None,
    ) -> Generation:
        """Streams if `on_tokens` is given. Cancelling closes the connection, on which the engine aborts."""
        body = {
            "input_ids": prompt,
            "sampling_params": _sampling_params(sampling, stop_ids),
            "return_logprob": True,
            "top_logprobs_num": alternatives,
            "stream": on_tokens is not None,
        }
        pause, deadline = 0.1, time.monotonic() + SILENCE_SECONDS
        while True:
            generation, adapter = Generation(), self.adapter
            own = {"rid": secrets.token_hex(16)} | ({"lora_path": adapter[0]} if adapter else {})
            try:
                await self._generate(body | own, generation, on_tokens)
                return replace(generation, versions=[adapter[1]] * len(generation.ids)) if adapter else generation
            except _Busy:  # The queue is then ours. Passing a 429 on would end some harnesses.
                if generation.ids or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause := min(2 * pause, 2))

    async def _generate(
        self, body: dict[str, Any], generation: Generation, on_tokens: Callable[[Generation], Awaitable[None]] | None
    ) -> None:
        # orjson writes an array without making a Python int of each id, which was a fifth of a long call's cost.
        # Its result keeps six times the memory that it needs, so that is copied.
        data = bytes(memoryview(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)))
        try:
            async with self._session.post(f"{self.url}/generate", data=data, headers=self._headers) as response:
                del data
                if response.status != 200:
                    raise self._refusal(response.status, await response.text())
                if on_tokens is None:
                    self._absorb(generation, await response.read())
                else:
                    await self._follow(response, generation, on_tokens)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise Fault(f"The engine at {self.url} failed: {type(error).__name__}: {error}") from error
        if generation.finish_reason is None:
            raise Fault(f"The engine at {self.url} cut its reply short.")

    async def info(self) -> EngineInfo:
        server = await self.call("GET", "/server_info")
        label = (await self.call("GET", "/model_info"))["weight_version"]
        return EngineInfo(server["max_req_input_len"], server["dtype"], self._version(label))

    async def reload(self, folder: Path, version: int) -> None:
        """Loads new weights. Generation in flight pauses, then goes on with a cache made anew.

        If loading fails the engine stays paused, because it may hold a mixture of two versions.
        """
        await self.call("POST", "/pause_generation", {"mode": "retract"})
        update = {"model_path": str(folder), "weight_version": str(version), "flush_cache": True}
        await self.call("POST", "/update_weights_from_disk", update)
        await self.call("POST", "/continue_generation", {})

    async def call(self, method: str, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            async with self._session.request(method, self.url + route, json=body, headers=self._headers) as reply:
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Fault(f"No engine answers at {self.url} ({error}). Check the URL and that it runs.") from error
        if reply.status in (401, 403):
            raise Fault(f"The engine at {self.url} refused our key. Set LONGREIN_ENGINE_KEY to its key.")
        if reply.status != 200:
            raise Fault(f"The engine at {self.url} answered {route} with {reply.status}: {text[:300]}")
        return msgspec.json.decode(text) if reply.content_type == "application/json" else text

    async def _follow(
        self,
        response: aiohttp.ClientResponse,
        generation: Generation,
        on_tokens: Callable[[Generation], Awaitable[None]],
    ) -> None:
        pending = b""
        while data := await response.content.readany():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    self._absorb(generation, line[6:])
            if generation.finish_reason is None:
                await on_tokens(generation)
                await asyncio.sleep(FLUSH_SECONDS)

    def _absorb(self, generation: Generation, data: bytes) -> None:
        chunk = _decode_chunk(data)
        if chunk.error is not None:
            status = chunk.error.get("code", 500) if isinstance(chunk.error, dict) else 500
            raise self._refusal(status, data.decode())
        meta = chunk.meta_info
        # The count is always cumulative. The lists are too, unless the engine streams incrementally.
        repeated = len(meta.output_token_logprobs) - (meta.completion_tokens - len(generation.ids))
        if repeated < 0:
            raise Fault(f"The engine at {self.url} sent tokens without their logprobs.")
        if repeated:
            warn_once(
                f"The engine at {self.url} repeats the whole reply in every chunk, which is slow for long replies. "
                "Start SGLang with --incremental-streaming-output."
            )
        for logprob, token, _ in meta.output_token_logprobs[repeated:]:
            generation.ids.append(token)
            generation.logprobs.append(logprob)
        for top in meta.output_top_logprobs[repeated:]:
            generation.alternatives.append([(logprob, token) for logprob, token, _ in top])
        if meta.finish_reason is not None:
            self._finish(generation, meta, meta.finish_reason)

    def _finish(self, generation: Generation, meta: _Meta, reason: dict[str, Any]) -> None:
        if reason["type"] == "abort":
            raise self._refusal(reason.get("status_code") or 500, f"aborted: {reason.get('message')}")
        for span in meta.weight_versions:
            generation.versions += [self._version(span.version)] * (span.end - span.start)
        if len(generation.versions) != len(generation.ids):
            raise Fault(f"The engine at {self.url} gave no weight version for its tokens. Use SGLang 1.0+.")
        generation.cached_tokens = meta.cached_tokens
        if reason["type"] == "length":
            generation.finish_reason = "length"
        else:
            generation.finish_reason = "stop_string" if isinstance(reason.get("matched"), str) else "end"

    def _version(self, label: str) -> int:
        if label == "default":
            return 0
        if not label.isdecimal():
            raise Fault(
                f"The engine at {self.url} calls its weights {label!r}. Start it with a whole number as its "
                "--weight-version."
            )
        return int(label)

    def _refusal(self, status: int, text: str) -> Fault | RequestError:
        if status == 400:
            return RequestError(f"The engine refused the request: {text[:500]}")
        kind = _Busy if status in (429, 503) else Fault
        return kind(f"The engine at {self.url} failed with {status}: {text[:500]}")


def _sampling_params(sampling: Sampling, stop_ids: list[int]) -> dict[str, Any]:
    params = {
        "max_new_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "stop_token_ids": stop_ids,
        "stop": list(sampling.stop) or None,
        "sampling_seed": sampling.seed,
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "logit_bias": sampling.logit_bias,
        "json_schema": sampling.json_schema,
    }
    return {name: value for name, value in params.items() if value is not None}
