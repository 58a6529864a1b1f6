"""What we ask of an engine over HTTP, whichever API it speaks."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import aiohttp
import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from longrein.runtime.pages import joined
from longrein.types.errors import Fault, RequestError
from longrein.types.turns import FinishReason, Ids, Sampling

Api = Literal["sglang", "vllm"]
Checksums = dict[str, str]
"""The SHA-256 of each tensor that a rank holds, under the engine's own name for it."""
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
    routes: NDArray[np.int16] | None = None
    """The experts chosen at each position from the one that was asked for, in one flat array."""

    def __add__(self, later: "Generation") -> "Generation":
        if not self.ids:
            return later
        lists = (vars(self)[name] + vars(later)[name] for name in ("ids", "logprobs", "alternatives", "versions"))
        return Generation(*lists, later.finish_reason, self.cached_tokens, later.routes)  # type: ignore[call-arg]


OnTokens = Callable[[Generation], Awaitable[None]] | None


@dataclass(frozen=True)
class EngineInfo:
    context_length: int
    """The most tokens that a prompt and its reply can have together."""
    dtype: str
    version: int
    tells_experts: bool = False


class EngineLost(Fault):
    """It cannot be reached, it broke off a reply, or its server answers for workers that have died."""


class _Busy(Fault):
    """The engine's queue is full."""


class Span(msgspec.Struct):
    version: str
    start: int
    end: int


def engine_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Idle connections are dropped before SGLang does so, at 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS),
    )


class EngineClient(ABC):
    api: ClassVar[Api]
    route: ClassVar[str]
    """Where it generates."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str = "") -> None:
        self.url = url.rstrip("/")
        self._session = session
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"

    @abstractmethod
    async def info(self) -> EngineInfo: ...

    async def reload(self, folder: Path, version: int, keep_kv: bool) -> None:
        """Loads new weights. Generation in flight pauses, then goes on with its cache or with one made anew.

        If loading fails the engine stays paused, because it may hold a mixture of two versions.
        """
        await self.pause(keep_kv)
        await self.load_weights(folder, version, keep_kv)
        await self.resume()

    @abstractmethod
    async def pause(self, keep_kv: bool) -> None: ...

    @abstractmethod
    async def load_weights(self, folder: Path, version: int, keep_kv: bool) -> None:
        """Only while it is paused."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def checksums(self, names: list[str] | None) -> list[Checksums]:
        """For each of its ranks, of at least the tensors that are named, or of all. Every rank must know each name."""

    @abstractmethod
    async def load_adapter(self, folder: Path) -> None:
        """Under the folder's name."""

    @abstractmethod
    async def unload_adapter(self, name: str) -> None:
        """Replies that are under way end on it."""

    @abstractmethod
    async def lend_memory(self, lent: bool) -> None:
        """Gives up its GPUs' memory, or takes it back."""

    @abstractmethod
    def _request(
        self, prompt: Ids, sampling: Sampling, stop_ids: list[int], alternatives: int, stream: bool, adapter: str | None
    ) -> dict[str, Any]: ...

    @abstractmethod
    def _absorb(self, generation: Generation, data: bytes, request: dict[str, Any]) -> None:
        """Adds a chunk, or a whole reply."""

    async def generate(
        self,
        prompt: Ids,
        sampling: Sampling,
        stop_ids: list[int],
        *,
        alternatives: int = 0,
        on_tokens: OnTokens = None,
        into: Generation | None = None,
        adapter: str | None = None,
        cache: str | None = None,
        routes_from: int | None = None,
    ) -> Generation:
        """Streams if `on_tokens` is given. Cancelling closes the connection, on which the engine aborts.

        `into` holds what has come so far, should it fail. Only requests that name the same `cache` share one.
        """
        streams = on_tokens is not None
        generation, pause, deadline = into or Generation(), 0.1, time.monotonic() + SILENCE_SECONDS
        while True:
            try:
                body = self._request(prompt, sampling, stop_ids, alternatives, streams, adapter)
                body |= {"cache_salt": cache} if cache else {}
                if routes_from is not None:
                    body |= {"return_routed_experts": True, "routed_experts_start_len": routes_from}
                await self._generate(body, generation, on_tokens)
                return generation
            except _Busy:  # The queue is then ours. Passing a 429 on would end some harnesses.
                if generation.ids or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause := min(2 * pause, 2))

    async def _generate(self, body: dict[str, Any], generation: Generation, on_tokens: OnTokens) -> None:
        # orjson writes an array without making a Python int of each id, which was a fifth of a long call's cost.
        # Its result keeps six times the memory that it needs, so that is copied.
        data = joined([np.frombuffer(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY), np.uint8)]).data
        try:
            async with self._session.post(self.url + self.route, data=data, headers=self._headers) as response:
                del data
                if response.status != 200:
                    raise self._refusal(response.status, await response.text())
                if on_tokens is None:
                    self._absorb(generation, await response.read(), body)
                else:
                    await self._follow(response, generation, on_tokens, body)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise EngineLost(f"The engine at {self.url} failed: {type(error).__name__}: {error}") from error
        if generation.finish_reason is None:
            raise EngineLost(f"The engine at {self.url} cut its reply short.")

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
        return msgspec.json.decode(text) if text and reply.content_type == "application/json" else text

    async def _follow(
        self,
        response: aiohttp.ClientResponse,
        generation: Generation,
        on_tokens: Callable[[Generation], Awaitable[None]],
        body: dict[str, Any],
    ) -> None:
        pending: list[bytes] = []
        while data := await response.content.readany():
            pending.append(data)
            if b"\n" not in data:  # A last chunk that has the experts can be many megabytes.
                continue
            *lines, rest = b"".join(pending).split(b"\n")
            pending = [rest]
            for line in lines:
                if line.startswith(b"data: {"):
                    self._absorb(generation, line[6:], body)
            if generation.finish_reason is None:
                await on_tokens(generation)
                await asyncio.sleep(FLUSH_SECONDS)

    def _label(self, generation: Generation, spans: list[Span] | None) -> None:
        generation.versions = []
        for span in spans or ():
            generation.versions += [self._version(span.version)] * (span.end - span.start)
        if len(generation.versions) != len(generation.ids):
            raise Fault(
                f"The engine at {self.url} gave no weight version for its tokens. Use SGLang 1.0+ or vLLM 0.35+."
            )

    def _version(self, label: str) -> int:
        if label == "default":
            return 0
        if not label.isdecimal():
            raise Fault(
                f"The engine at {self.url} calls its weights {label!r}. Give it a whole number as its weight version."
            )
        return int(label)

    def _check_chunk(self, error: Any, data: bytes) -> None:
        if error is not None:
            raise self._refusal(error.get("code", 500) if isinstance(error, dict) else 500, data.decode())

    def _refusal(self, status: int, text: str) -> Fault | RequestError:
        if status == 400:
            return RequestError(f"The engine refused the request: {text[:500]}")
        kind = _Busy if status in (429, 503) else EngineLost if status >= 500 else Fault
        return kind(f"The engine at {self.url} failed with {status}: {text[:500]}")
