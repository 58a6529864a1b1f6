"""What we ask of an engine over HTTP, whichever API it speaks."""

import asyncio
import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import aiohttp
import msgspec
import orjson
import xxhash

from longrein.engines.generation import GenerateRequest, Generation, OnTokens
from longrein.types.errors import Fault, RequestError
from longrein.types.turns import Ids

EngineApi = Literal["sglang", "vllm"]
Checksums = dict[str, str]
"""The hash of each tensor that a rank holds, under the engine's own name for it."""
HASHES: dict[str, Callable[[Any], Any]] = {"sha256": hashlib.sha256, "xxh3": xxhash.xxh3_128}
FLUSH_SECONDS = 0.02
"""Streamed tokens are passed on in batches, at most this long after they arrive."""
SILENCE_SECONDS = 1800
"""An engine that says nothing for this long has failed."""
_FIRST_BACKOFF_SECONDS = 0.2
_LONGEST_BACKOFF_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What a running engine says about itself."""

    context_length: int
    """The most tokens that a prompt and its reply can have together."""
    dtype: str
    version: int
    returns_routed_experts: bool = False


class EngineLost(Fault):
    """An engine cannot be reached, has broken off a reply, or answers for workers that have died."""


class _QueueFull(Fault):
    """An engine has turned a request away because its queue is full."""


class VersionSpan(msgspec.Struct, kw_only=True):
    """A run of a reply's tokens that one weight version sampled, as both APIs report it."""

    version: str
    start: int
    end: int


def engine_session() -> aiohttp.ClientSession:
    """Open an HTTP session for talking to engines. It has no limit on connections."""
    return aiohttp.ClientSession(
        # Idle connections are dropped before SGLang does so, at 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS),
    )


class EngineClient(ABC):
    """A client of one engine.

    This class does the HTTP: streaming, waiting out a full queue, and turning failures into errors. A subclass for each
    API spells the requests and reads the replies. A client keeps no state, so it is cheap to make one for each call.
    """

    api: ClassVar[EngineApi]
    generate_route: ClassVar[str]
    checksum_hash: ClassVar[str] = "sha256"
    """Which of `HASHES` the engine's `checksums` are."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str = "") -> None:
        self.url = url.rstrip("/")
        self._session = session
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"

    async def generate(
        self, request: GenerateRequest, on_tokens: OnTokens = None, *, into: Generation | None = None
    ) -> Generation:
        """Sample one reply, and stream it if `on_tokens` is given.

        Cancelling closes the connection, on which the engine aborts. The reply is collected in `into`, if that is
        given, so that the caller has the tokens so far when the engine fails.
        """
        prompt_ids = request.prompt.text_ids(f"The engine at {self.url}")
        generation = into or Generation()
        backoff = _FIRST_BACKOFF_SECONDS
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            try:
                await self._generate_once(request, prompt_ids, generation, on_tokens)
                return generation
            except _QueueFull:  # We wait in its place. Passing a 429 on would end some harnesses.
                if generation.ids or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    async def call(self, method: str, route: str, body: dict[str, Any] | None = None) -> Any:
        """Call any of the engine's routes, and return its answer: decoded if it is JSON, and else as text."""
        # A server drops a connection unannounced after an error of its own, which would fail the next call on it.
        headers = self._headers | {"connection": "close"}
        try:
            async with self._session.request(method, self.url + route, json=body, headers=headers) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Fault(f"No engine answers at {self.url} ({error}). Check the URL and that it runs.") from error
        if response.status in (401, 403):
            raise Fault(f"The engine at {self.url} refused our key. Set LONGREIN_ENGINE_KEY to its key.")
        if response.status != 200:
            raise Fault(f"The engine at {self.url} answered {route} with {response.status}: {text[:300]}")
        if text and response.content_type == "application/json":
            return msgspec.json.decode(text)
        return text

    async def reload(self, folder: Path, version: int, *, keep_kv: bool) -> None:
        """Load new weights. Generation in flight pauses, then goes on with its cache or with one made anew.

        If loading fails the engine stays paused, because it may hold a mixture of two versions.
        """
        await self.pause(keep_kv=keep_kv)
        await self.load_weights(folder, version, keep_kv=keep_kv)
        await self.resume()

    @abstractmethod
    async def info(self) -> EngineInfo:
        """Ask the engine for its context length, dtype and weight version."""

    @abstractmethod
    async def pause(self, *, keep_kv: bool) -> None:
        """Pause generation. Unless `keep_kv` is set, the replies in flight give up their cached keys and values."""

    @abstractmethod
    async def load_weights(self, folder: Path, version: int, *, keep_kv: bool) -> None:
        """Have a paused engine read a model folder on its own machine, and call it `version`."""

    async def update_draft(self, folder: Path) -> None:  # noqa: B027
        """Have the paused engine take its draft head from a model folder, unless that came with the weights."""

    @abstractmethod
    async def resume(self) -> None:
        """Let generation go on after a pause."""

    @abstractmethod
    async def weight_version(self) -> str:
        """Ask what the engine calls the weights that it holds."""

    @abstractmethod
    async def checksums(self, names: list[str] | None, *, with_draft: bool = False) -> list[Checksums]:
        """Ask each rank for checksums of at least the named tensors, or of all. Every rank must know each name.

        With `with_draft`, those of its draft model are included, if the engine can give them.
        """

    @abstractmethod
    async def load_adapter(self, folder: Path) -> None:
        """Load a peft folder as a LoRA adapter, which takes the folder's name."""

    @abstractmethod
    async def unload_adapter(self, name: str) -> None:
        """Unload a LoRA adapter. Replies that are under way still end on it."""

    @abstractmethod
    async def offload(self) -> None:
        """Have the engine give up its GPUs' memory, so that a colocated trainer can use it. Open replies wait."""

    @abstractmethod
    async def onload(self) -> None:
        """Have the engine take its GPUs' memory back, and go on with the replies that have waited."""

    @abstractmethod
    def _request_body(self, request: GenerateRequest, prompt_ids: Ids, *, stream: bool) -> dict[str, Any]:
        """Spell a request as this API's JSON."""

    @abstractmethod
    def _add_chunk(self, generation: Generation, data: bytes, request: GenerateRequest) -> None:
        """Add one chunk of a stream, or a whole reply, to the generation."""

    async def _generate_once(
        self, request: GenerateRequest, prompt_ids: Ids, generation: Generation, on_tokens: OnTokens
    ) -> None:
        body = self._request_body(request, prompt_ids, stream=on_tokens is not None)
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if request.routed_experts_from is not None:
            body["return_routed_experts"] = True
            body["routed_experts_start_len"] = request.routed_experts_from
        # orjson writes an array without making a Python int of each id, which was a fifth of a long call's cost.
        # Its result keeps six times the memory that it needs, so that is copied.
        data = memoryview(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)).tobytes()
        try:
            async with self._session.post(self.url + self.generate_route, data=data, headers=self._headers) as response:
                del data  # A reply can take minutes.
                if response.status != 200:
                    raise self._error_for(response.status, await response.text())
                if on_tokens is None:
                    self._add_chunk(generation, await response.read(), request)
                else:
                    await self._read_stream(response, request, generation, on_tokens)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise EngineLost(f"The engine at {self.url} failed: {type(error).__name__}: {error}") from error
        if generation.finish_reason is None:
            raise EngineLost(f"The engine at {self.url} cut its reply short.")

    async def _read_stream(
        self,
        response: aiohttp.ClientResponse,
        request: GenerateRequest,
        generation: Generation,
        on_tokens: Callable[[Generation], Awaitable[None]],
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
                    self._add_chunk(generation, line.removeprefix(b"data: "), request)
            if generation.finish_reason is None:
                await on_tokens(generation)
                await asyncio.sleep(FLUSH_SECONDS)

    def _set_versions(self, generation: Generation, spans: list[VersionSpan]) -> None:
        """Give each token of a finished reply its weight version."""
        generation.versions = []
        for span in spans:
            generation.versions += [self._parse_version(span.version)] * (span.end - span.start)
        if len(generation.versions) != len(generation.ids):
            raise Fault(
                f"The engine at {self.url} gave no weight version for its tokens. Use SGLang 1.0+ or vLLM 0.35+."
            )

    def _parse_version(self, label: str) -> int:
        if label == "default":  # The weights that the engine started with.
            return 0
        if not label.isdecimal():
            raise Fault(
                f"The engine at {self.url} calls its weights {label!r}. Give it a whole number as its weight version."
            )
        return int(label)

    def _raise_chunk_error(self, error: Any, data: bytes) -> None:
        """Raise the error that a chunk carries, if any. A stream's HTTP status was sent before it could fail."""
        if error is None:
            return
        status = error.get("code", 500) if isinstance(error, dict) else 500
        raise self._error_for(status, data.decode())

    def _error_for(self, status: int, text: str) -> Fault | RequestError:
        if status == 400:
            return RequestError(f"The engine refused the request: {text[:500]}")
        message = f"The engine at {self.url} failed with {status}: {text[:500]}"
        if status in (429, 503):
            return _QueueFull(message)
        if status >= 500:
            return EngineLost(message)
        return Fault(message)
