"""The built-in engine's HTTP routes, which are SGLang's but for `/patch_weights`."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from longrein.engines.builtin.patching import file_views
from longrein.engines.builtin.receiving import BroadcastSession
from longrein.engines.builtin.sampling import SamplingParams
from longrein.engines.builtin.scheduler import GenerationJob, Scheduler
from longrein.engines.chunks import SampledToken, chunk_of, chunks_response
from longrein.engines.vllm_path.longrein_collective import join_sender
from longrein.runtime.http import bearer, could_be_web_page, same_key
from longrein.runtime.threads import in_own_thread
from longrein.types.errors import LongreinError, RequestError
from longrein.types.inputs import ModelInput
from longrein.types.turns import as_ids

T = TypeVar("T")
_UNLOAD_POLL_SECONDS = 0.05


class _GenerateBody(msgspec.Struct, kw_only=True):
    input_ids: list[int]
    sampling_params: SamplingParams = msgspec.field(default_factory=SamplingParams)
    top_logprobs_num: int = 0
    stream: bool = False
    lora_path: str | None = None
    cache_salt: str | None = None
    # SGLang's fields for media. They are named so that they are refused, and not passed over.
    image_data: Any = None
    audio_data: Any = None
    video_data: Any = None


class EngineServer:
    """The routes of the built-in engine, and the loop that steps its scheduler.

    The scheduler runs on one thread of its own, so the routes answer while the model computes. Everything that touches
    it is queued on that thread, and so happens between two steps.
    """

    def __init__(self, scheduler: Scheduler, key: str) -> None:
        self._scheduler = scheduler
        self._key = key
        self._thread = ThreadPoolExecutor(1)
        self._new_jobs: list[GenerationJob] = []
        self._replies_under_way = Counter[str | None]()
        """The count for each adapter."""
        self._usable_adapters = set[str]()
        """The adapters that new replies may use."""
        self._paused = False
        self._group: Any = None
        self._broadcast: BroadcastSession | None = None
        self._wake = asyncio.Event()

    def create_app(self) -> FastAPI:
        """Build the app. Each route has the name of its method."""
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_key)])
        app.add_exception_handler(LongreinError, lambda _, error: JSONResponse({"error": {"message": str(error)}}, 400))
        for query in (self.health, self.model_info, self.server_info):
            app.get(f"/{query.__name__}")(query)
        for action in (
            self.generate,
            self.pause_generation,
            self.continue_generation,
            self.update_weights_from_disk,
            self.patch_weights,
            self.init_weights_update_group,
            self.destroy_weights_update_group,
            self.begin_weight_update,
            self.update_weights_from_distributed,
            self.end_weight_update,
            self.weights_checker,
            self.release_memory_occupation,
            self.resume_memory_occupation,
            self.load_lora_adapter,
            self.unload_lora_adapter,
        ):
            app.post(f"/{action.__name__}")(action)
        return app

    async def run(self) -> None:
        """Step the scheduler whenever it has work and is not paused. This runs until it is cancelled."""
        while True:
            self._wake.clear()
            has_work = self._new_jobs or self._scheduler.jobs
            if self._paused or not has_work:
                await self._wake.wait()
                continue
            new_jobs = self._new_jobs
            self._new_jobs = []
            await self._on_scheduler_thread(self._step, new_jobs)

    async def generate(self, request: Request) -> Response:
        """Sample one reply, whole or as a stream."""
        try:
            body = msgspec.json.decode(await request.body(), type=_GenerateBody)
        except msgspec.DecodeError as error:
            raise RequestError(str(error)) from error
        self._check_request(body)
        return await chunks_response(request, self._chunks(body), stream=body.stream)

    async def health(self) -> Response:
        """Answer, to show that the model has loaded."""
        return Response()

    async def model_info(self) -> dict[str, Any]:
        """Report the weight version."""
        return {"weight_version": self._scheduler.version}

    async def server_info(self) -> dict[str, Any]:
        """Report the context length and the dtype."""
        dtype = str(self._scheduler.dtype).removeprefix("torch.")
        return {"max_req_input_len": self._scheduler.context_length, "dtype": dtype}

    async def pause_generation(self) -> None:
        """Stop stepping. This answers once the step under way has ended."""
        self._paused = True
        await self._on_scheduler_thread(lambda: None)

    async def continue_generation(self) -> None:
        """Step again after a pause."""
        self._paused = False
        self._wake.set()

    async def release_memory_occupation(self) -> None:
        """Pause, and give up the GPU's memory."""
        await self.pause_generation()
        await self._on_scheduler_thread(self._scheduler.offload)

    async def resume_memory_occupation(self) -> None:
        """Take the GPU's memory back, and go on."""
        await self._on_scheduler_thread(self._scheduler.onload)
        await self.continue_generation()

    async def update_weights_from_disk(self, body: dict[str, Any]) -> dict[str, Any]:
        """Load the model folder at `model_path` as `weight_version`."""
        load = partial(self._scheduler.load, flush_cache=body.get("flush_cache", True))
        try:
            await self._on_scheduler_thread(load, Path(body["model_path"]), body["weight_version"])
        except (OSError, RuntimeError) as error:
            raise RequestError(f"Cannot load {body['model_path']}: {error}") from error
        return {"success": True}

    async def patch_weights(self, body: dict[str, Any]) -> dict[str, Any]:
        """Apply the files in `patches`, which lead to the weights at `model_path`, and call those `weight_version`."""
        patch = partial(self._scheduler.patch, flush_cache=body["flush_cache"])
        patches = [Path(path) for path in body["patches"]]
        try:
            await self._on_scheduler_thread(patch, Path(body["model_path"]), patches, body["weight_version"])
        except (OSError, RuntimeError) as error:
            raise RequestError(f"Cannot apply the patches: {error}") from error
        return {"success": True}

    async def init_weights_update_group(self, body: dict[str, Any]) -> None:
        """Join the process group in which a rank of the trainer broadcasts."""
        try:
            self._group = await in_own_thread(partial(join_sender, body, worker=0))
        except RuntimeError as error:
            raise RequestError(f"Cannot join the trainer: {error}") from error

    async def destroy_weights_update_group(self) -> None:
        """Leave that group."""
        self._group = None

    async def begin_weight_update(self) -> None:
        """Get ready for the broadcasts of one version."""
        model = self._scheduler.model
        self._broadcast = BroadcastSession(await self._on_scheduler_thread(file_views, model), model.device)

    async def update_weights_from_distributed(self, body: dict[str, Any]) -> None:
        """Receive one bucket of tensors. With the last comes `weight_version`."""
        if self._broadcast is None or self._group is None:
            raise RequestError("Call /init_weights_update_group and /begin_weight_update first.")
        try:
            await self._on_scheduler_thread(self._broadcast.receive, self._group, body)
        except RuntimeError as error:
            raise RequestError(f"Cannot receive the weights: {error}") from error
        if "weight_version" in body:
            self._broadcast.check_whole()
            begin = partial(self._scheduler.begin_version, flush_cache=body["flush_cache"])
            await self._on_scheduler_thread(begin, body["weight_version"])

    async def end_weight_update(self) -> None:
        """Take no more broadcasts of this version."""
        self._broadcast = None

    async def load_lora_adapter(self, body: dict[str, str]) -> dict[str, Any]:
        """Load the peft folder at `lora_path` as `lora_name`."""
        try:
            await self._on_scheduler_thread(self._scheduler.load_adapter, body["lora_name"], Path(body["lora_path"]))
        except (OSError, RuntimeError, ValueError) as error:
            raise RequestError(f"Cannot load {body['lora_path']}: {error}") from error
        self._usable_adapters.add(body["lora_name"])
        return {"success": True}

    async def unload_lora_adapter(self, body: dict[str, str]) -> dict[str, Any]:
        """Unload the adapter `lora_name`, once the replies that use it have ended."""
        name = body["lora_name"]
        self._usable_adapters.discard(name)
        while self._replies_under_way[name]:
            await asyncio.sleep(_UNLOAD_POLL_SECONDS)
        del self._replies_under_way[name]
        await self._on_scheduler_thread(self._scheduler.unload_adapter, name)
        return {"success": True}

    async def weights_checker(
        self, body: dict[str, Any], algorithm: Literal["sha256", "xxh3"] = "sha256"
    ) -> dict[str, Any]:
        """Report the hashes of the parameters in `names`, or of all. The `selector` "all" adds the draft head's."""
        checksums = await self._on_scheduler_thread(self._scheduler.checksums, body.get("names"), algorithm)
        if body.get("selector") == "all":
            checksums |= await self._on_scheduler_thread(self._scheduler.draft_checksums, algorithm)
        return {"success": True, "ranks": [{"checksums": checksums}]}

    def _step(self, new_jobs: list[GenerationJob]) -> None:
        self._scheduler.jobs += new_jobs
        self._scheduler.step()

    async def _on_scheduler_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _check_key(self, request: Request) -> None:
        if self._key and not same_key(bearer(request), self._key):
            raise HTTPException(401, "Wrong key.")
        if not self._key and could_be_web_page(request):
            raise HTTPException(403, "With no key, this engine answers only programs that call it as localhost.")

    def _check_request(self, body: _GenerateBody) -> None:
        params = body.sampling_params
        context_length = self._scheduler.context_length
        if body.image_data or body.audio_data or body.video_data:
            raise RequestError("The built-in engine takes only text, so no image_data, audio_data or video_data.")
        if not body.input_ids or params.max_new_tokens < 1:
            raise RequestError("Give at least one input id, and ask for at least one token.")
        if len(body.input_ids) + params.max_new_tokens > context_length:
            raise RequestError(f"The prompt and max_new_tokens exceed the context of {context_length} tokens.")
        if not all(0 <= token < self._scheduler.vocabulary_size for token in (*body.input_ids, *params.logit_bias)):
            raise RequestError("A token id is outside the vocabulary.")
        self._check_adapter(body.lora_path)
        if params.json_schema is not None:
            raise RequestError("The built-in engine has no grammars, so no response_format. SGLang has.")

    def _check_adapter(self, name: str | None) -> None:
        if name is not None and name not in self._usable_adapters:
            raise RequestError(f"The adapter {name} is not loaded.")

    async def _chunks(self, body: _GenerateBody) -> AsyncIterator[dict[str, Any]]:
        """Run a job. Yields a chunk for each token when streaming, and otherwise one for them all."""
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[SampledToken]()

        def emit(sampled: SampledToken) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, sampled)

        self._check_adapter(body.lora_path)  # A stream starts a moment after its request was checked.
        job = GenerationJob(
            prompt=ModelInput(as_ids(body.input_ids)),
            params=body.sampling_params,
            emit=emit,
            alternatives=body.top_logprobs_num,
            adapter=body.lora_path,
            cache_salt=body.cache_salt,
        )
        self._replies_under_way[job.adapter] += 1
        self._new_jobs.append(job)
        self._wake.set()
        tokens: list[SampledToken] = []
        finished = False
        try:
            while not finished:
                tokens.append(await queue.get())
                finished = tokens[-1].finish_reason is not None
                if body.stream or finished:
                    count = 1 if body.stream else len(tokens)
                    yield chunk_of(job.prompt_length, job.cached_tokens, tokens, count)
        finally:
            job.done = True
            self._replies_under_way[job.adapter] -= 1
