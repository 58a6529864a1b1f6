"""vLLM's HTTP API, with token ids in and out. Updates go through its development routes."""

import asyncio
import json
from pathlib import Path
from typing import Any

import msgspec
from typing_extensions import override

from longrein.engines.clients.base import Checksums, EngineClient, EngineInfo, VersionSpan
from longrein.engines.generation import GenerateRequest, Generation
from longrein.models.draft_layouts import draft_layout
from longrein.models.files import ModelFiles
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput
from longrein.types.turns import Ids, Sampling, as_ids
from longrein.weights.folders import WEIGHTS_FILE


class _VllmLogprobs(msgspec.Struct, kw_only=True):
    tokens: list[str] = []
    """Each is "token_id:N". Asking for the ids as numbers would have the whole prompt sent back."""
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []


class _VllmChoice(msgspec.Struct, kw_only=True):
    logprobs: _VllmLogprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[VersionSpan] | None = None


class _VllmPromptDetails(msgspec.Struct, kw_only=True):
    cached_tokens: int | None = None


class _VllmUsage(msgspec.Struct, kw_only=True):
    prompt_tokens_details: _VllmPromptDetails | None = None


class _VllmSpeculation(msgspec.Struct, kw_only=True):
    num_draft_tokens: int
    num_accepted_draft_tokens: int


class _VllmMetrics(msgspec.Struct, kw_only=True):
    speculative_decoding: _VllmSpeculation | None = None


class _VllmChunk(msgspec.Struct, kw_only=True):
    choices: list[_VllmChoice] = []
    usage: _VllmUsage | None = None
    metrics: _VllmMetrics | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_VllmChunk).decode


class VllmClient(EngineClient):
    """A client of vLLM's completions route and of its development routes."""

    api = "vllm"
    generate_route = "/v1/completions"

    @override
    async def info(self) -> EngineInfo:
        # A server gives its settings only on the development routes, so the one that matters is tried out.
        models = await self.call("GET", "/v1/models")
        plain = await self._sample_one_token(temperature=1)
        hot = await self._sample_one_token(temperature=2)
        if _top_two_gap(hot) > 0.75 * _top_two_gap(plain) > 0:  # Twice the temperature should halve the gap.
            raise Fault(
                f"The vLLM at {self.url} gives logprobs from before the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        try:
            server = await self.call("GET", "/server_info?config_format=json")
            dtype = server["vllm_config"]["model_config"]["dtype"].removeprefix("torch.")
        except Fault:
            dtype = "unknown"  # An audit then allows for bf16.
        return EngineInfo(context_length=models["data"][0]["max_model_len"], dtype=dtype, version=hot.versions[0])

    @override
    async def pause(self, *, keep_kv: bool) -> None:
        await self.call("POST", f"/pause?mode=keep&clear_cache={not keep_kv}")

    @override
    async def load_weights(self, folder: Path, version: int, *, keep_kv: bool) -> None:
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self.call("POST", "/collective_rpc", update)
        await self.call("POST", "/update_weight_version", {"new_version": str(version)})

    @override
    async def update_draft(self, folder: Path) -> None:
        layout = await asyncio.to_thread(draft_layout, ModelFiles(folder))
        arguments = {"path": str(folder / WEIGHTS_FILE), "prefix": layout.prefix, "copies": json.dumps(layout.copies)}
        await self.call("POST", "/collective_rpc", {"method": "longrein_reload_draft", "kwargs": arguments})

    @override
    async def resume(self) -> None:
        await self.call("POST", "/resume")

    @override
    async def weight_version(self) -> str:
        answer = await self.call("GET", "/weight_info")
        return str(answer["weight_version"])

    @override
    async def checksums(self, names: list[str] | None, *, with_draft: bool = False) -> list[Checksums]:
        # vLLM always hashes every tensor. Each name starts with its rank's, as in "dp0:pp0:pcp0:tp1:".
        answer = await self.call("POST", "/weight_checker", {"action": "checksum"})
        by_rank: dict[str, Checksums] = {}
        for key, checksum in answer["checksums"].items():
            rank, _, name = key.rpartition(":")
            by_rank.setdefault(rank, {})[name] = checksum
        return [by_rank[rank] for rank in sorted(by_rank)]

    @override
    async def load_adapter(self, folder: Path) -> None:
        await self.call("POST", "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    @override
    async def unload_adapter(self, name: str) -> None:
        await self.call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    @override
    async def offload(self) -> None:
        await self.call("POST", "/sleep?level=1&mode=keep")  # By default it aborts the requests that are open.

    @override
    async def onload(self) -> None:
        await self.call("POST", "/wake_up")

    async def _sample_one_token(self, temperature: float) -> Generation:
        sampling = Sampling(max_tokens=1, temperature=temperature)
        return await self.generate(GenerateRequest(prompt=ModelInput(as_ids([0])), sampling=sampling, alternatives=2))

    def _request_body(self, request: GenerateRequest, prompt_ids: Ids, *, stream: bool) -> dict[str, Any]:
        sampling = request.sampling
        # Whatever is left out would be taken from the model's generation_config.json.
        body = {
            "model": request.adapter,
            "prompt": prompt_ids,
            "max_tokens": sampling.max_tokens,
            "temperature": 0.0 if sampling.greedy else sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": sampling.logit_bias,
            "seed": sampling.seed,
            "stop": list(sampling.stop),
            "stop_token_ids": request.stop_ids,
            # vLLM looks for stop strings in the decoded text, and the end of reasoning is often a special token.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "structured_outputs": {"json": sampling.json_schema} if sampling.json_schema else None,
            "logprobs": request.alternatives,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
            "stream": stream,
            "stream_options": {"include_usage": True} if stream else None,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _add_chunk(self, generation: Generation, data: bytes, request: GenerateRequest) -> None:
        chunk = _decode_chunk(data)
        self._raise_chunk_error(chunk.error, data)
        if chunk.usage and chunk.usage.prompt_tokens_details:
            generation.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0
        if chunk.metrics and chunk.metrics.speculative_decoding:
            generation.proposed_drafts = chunk.metrics.speculative_decoding.num_draft_tokens
            generation.accepted_drafts = chunk.metrics.speculative_decoding.num_accepted_draft_tokens
        for choice in chunk.choices:
            if choice.logprobs is not None:
                _add_tokens(generation, choice.logprobs, request.alternatives)
            if choice.finish_reason is not None:
                self._finish(generation, choice)

    def _finish(self, generation: Generation, choice: _VllmChoice) -> None:
        if choice.finish_reason not in ("stop", "length"):
            raise self._error_for(500, f"it ended a reply with {choice.finish_reason!r}")
        self._set_versions(generation, choice.weight_versions or [])
        if choice.finish_reason == "length":
            generation.finish_reason = "length"
        elif isinstance(choice.stop_reason, str):
            generation.finish_reason = "stop_string"
        else:
            generation.finish_reason = "end"


def _add_tokens(generation: Generation, logprobs: _VllmLogprobs, alternatives: int) -> None:
    generation.ids += map(_token_id, logprobs.tokens)
    generation.logprobs += logprobs.token_logprobs
    if not alternatives:
        return
    for likeliest in logprobs.top_logprobs:
        pairs = sorted(((logprob, _token_id(token)) for token, logprob in likeliest.items()), reverse=True)
        generation.alternatives.append(pairs[:alternatives])  # vLLM lists the sampled token too.


def _token_id(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _top_two_gap(generation: Generation) -> float:
    """Return the difference between the logprobs of the two likeliest first tokens."""
    (best, _), (second, _) = generation.alternatives[0]
    return best - second
