"""The built-in engine's HTTP routes."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from longrein.engines.builtin.sampling import SamplingParams
from longrein.engines.builtin.scheduler import Job, Scheduler
from longrein.engines.chunks import Sampled, chunk_of
from longrein.runtime.http import bearer, could_be_web_page, same_key, unless_disconnected
from longrein.types.errors import LongreinError, RequestError

T = TypeVar("T")


class _GenerateRequest(msgspec.Struct):
    input_ids: list[int]
    sampling_params: SamplingParams = msgspec.field(default_factory=SamplingParams)
    top_logprobs_num: int = 0
    stream: bool = False
    lora_path: str | None = None
    cache_salt: str | None = None


class EngineServer:
    def __init__(self, scheduler: Scheduler, key: str) -> None:
        self._scheduler = scheduler
        self._key = key
        self._thread = ThreadPoolExecutor(1)
        self._arrivals: list[Job] = []
        self._replies = Counter[str | None]()
        """Those under way, by adapter."""
        self._adapters = set[str]()
        """Those that new replies may use."""
        self._paused = False
        self._wake = asyncio.Event()

    def create_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_key)])
        app.add_exception_handler(LongreinError, lambda _, e: JSONResponse({"error": {"message": str(e)}}, 400))
        for route in (self.health, self.model_info, self.server_info):
            app.get(f"/{route.__name__}")(route)
        for action in (
            self.generate,
            self.pause_generation,
            self.continue_generation,
            self.update_weights_from_disk,
            self.weights_checker,
            self.release_memory_occupation,
            self.resume_memory_occupation,
            self.load_lora_adapter,
            self.unload_lora_adapter,
        ):
            app.post(f"/{action.__name__}")(action)
        return app

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if self._paused or not (self._arrivals or self._scheduler.jobs):
                await self._wake.wait()
                continue
            arrivals, self._arrivals = self._arrivals, []
            await self._in_turn(self._step, arrivals)

    async def generate(self, request: Request) -> Response:
        try:
            body = msgspec.json.decode(await request.body(), type=_GenerateRequest)
        except msgspec.DecodeError as error:
            raise RequestError(str(error)) from error
        self._check(body)
        chunks = self._chunks(body)
        if body.stream:
            events = (b"data: %s\n\n" % msgspec.json.encode(chunk) async for chunk in chunks)
            return StreamingResponse(events, media_type="text/event-stream")
        whole = await unless_disconnected(request, anext(chunks))
        return Response(msgspec.json.encode(whole), media_type="application/json")

    async def health(self) -> Response:
        return Response()

    async def model_info(self) -> dict[str, Any]:
        return {"weight_version": self._scheduler.version}

    async def server_info(self) -> dict[str, Any]:
        dtype = str(self._scheduler.dtype).removeprefix("torch.")
        return {"max_req_input_len": self._scheduler.context_length, "dtype": dtype}

    async def pause_generation(self) -> None:
        self._paused = True
        await self._in_turn(lambda: None)  # The step under way ends first.

    async def continue_generation(self) -> None:
        self._paused = False
        self._wake.set()

    async def release_memory_occupation(self) -> None:
        await self.pause_generation()
        await self._in_turn(self._scheduler.occupy, False)

    async def resume_memory_occupation(self) -> None:
        await self._in_turn(self._scheduler.occupy, True)
        await self.continue_generation()

    async def update_weights_from_disk(self, body: dict[str, Any]) -> dict[str, Any]:
        try:
            folder, flush = Path(body["model_path"]), body.get("flush_cache", True)
            await self._in_turn(self._scheduler.load, folder, body["weight_version"], flush)
        except (OSError, RuntimeError) as error:
            raise RequestError(f"Cannot load {body['model_path']}: {error}") from error
        return {"success": True}

    async def load_lora_adapter(self, body: dict[str, str]) -> dict[str, Any]:
        try:
            await self._in_turn(self._scheduler.load_adapter, body["lora_name"], Path(body["lora_path"]))
        except (OSError, RuntimeError, ValueError) as error:
            raise RequestError(f"Cannot load {body['lora_path']}: {error}") from error
        self._adapters.add(body["lora_name"])
        return {"success": True}

    async def unload_lora_adapter(self, body: dict[str, str]) -> dict[str, Any]:
        self._adapters.discard(name := body["lora_name"])
        while self._replies[name]:
            await asyncio.sleep(0.05)
        del self._replies[name]
        await self._in_turn(self._scheduler.unload_adapter, name)
        return {"success": True}

    async def weights_checker(self, body: dict[str, Any]) -> dict[str, Any]:
        checksums = await self._in_turn(self._scheduler.checksums, body.get("names"))
        return {"success": True, "ranks": [{"checksums": checksums}]}

    def _step(self, arrivals: list[Job]) -> None:
        self._scheduler.jobs += arrivals
        self._scheduler.step()

    async def _in_turn(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _check_key(self, request: Request) -> None:
        if self._key and not same_key(bearer(request), self._key):
            raise HTTPException(401, "Wrong key.")
        if not self._key and could_be_web_page(request):
            raise HTTPException(403, "With no key, this engine answers only programs that call it as localhost.")

    def _check(self, body: _GenerateRequest) -> None:
        params, limit = body.sampling_params, self._scheduler.context_length
        if not body.input_ids or params.max_new_tokens < 1:
            raise RequestError("Give at least one input id, and ask for at least one token.")
        if len(body.input_ids) + params.max_new_tokens > limit:
            raise RequestError(f"The prompt and max_new_tokens exceed the context of {limit} tokens.")
        if not all(0 <= i < self._scheduler.vocabulary_size for i in (*body.input_ids, *params.logit_bias)):
            raise RequestError("A token id is outside the vocabulary.")
        self._check_adapter(body.lora_path)
        if params.json_schema is not None:
            raise RequestError("The built-in engine has no grammars, so no response_format. SGLang has.")

    def _check_adapter(self, name: str | None) -> None:
        if name is not None and name not in self._adapters:
            raise RequestError(f"The adapter {name} is not loaded.")

    async def _chunks(self, body: _GenerateRequest) -> AsyncIterator[dict[str, Any]]:
        """A chunk for each token when streaming, and otherwise one for them all."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Sampled]()

        def emit(sampled: Sampled) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, sampled)

        self._check_adapter(body.lora_path)  # A stream starts a moment after its request was checked.
        job = Job(body.input_ids, body.sampling_params, body.top_logprobs_num, emit, body.lora_path, body.cache_salt)
        self._replies[job.adapter] += 1
        self._arrivals.append(job)
        self._wake.set()
        tokens: list[Sampled] = []
        try:
            while not tokens or tokens[-1].finish_reason is None:
                tokens.append(await queue.get())
                if body.stream or tokens[-1].finish_reason is not None:
                    yield chunk_of(len(job.prompt), job.cached_tokens, tokens, 1 if body.stream else len(tokens))
        finally:
            job.done = True
            self._replies[job.adapter] -= 1
