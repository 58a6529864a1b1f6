"""The part of SGLang's HTTP API that we use, which our own engines speak too."""

import secrets
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longrein.engines.clients.base import Checksums, EngineClient, EngineInfo, Generation, Span
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault
from longrein.types.turns import Ids, Sampling

_NAN = "NaN happened"
"""SGLang reports that as the stop string that matched, and writes in an end token that was not sampled."""


class _Meta(msgspec.Struct):
    completion_tokens: int = 0
    cached_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, Any]] = []
    output_top_logprobs: list[list[tuple[float, int, Any]]] = []
    finish_reason: dict[str, Any] | None = None
    weight_version: str | None = None
    """Of this chunk. The spans, which come with the last, are of the whole reply."""
    weight_versions: list[Span] = []
    routed_experts: bytes | None = None


class _Chunk(msgspec.Struct):
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class SGLangClient(EngineClient):
    api, route = "sglang", "/generate"

    async def info(self) -> EngineInfo:
        server = await self.call("GET", "/server_info")
        label = (await self.call("GET", "/model_info"))["weight_version"]
        tells_experts = server.get("enable_return_routed_experts", False)
        return EngineInfo(server["max_req_input_len"], server["dtype"], self._version(label), tells_experts)

    async def pause(self, keep_kv: bool) -> None:
        await self.call("POST", "/pause_generation", {"mode": "in_place" if keep_kv else "retract"})

    async def load_weights(self, folder: Path, version: int, keep_kv: bool) -> None:
        update = {"model_path": str(folder), "weight_version": str(version), "flush_cache": not keep_kv}
        await self.call("POST", "/update_weights_from_disk", update)

    async def resume(self) -> None:
        await self.call("POST", "/continue_generation", {})

    async def checksums(self, names: list[str] | None) -> list[Checksums]:
        request = {"action": "raw_checksum", "names": names, "selector": "target"}  # Not those of a draft model.
        ranks = (await self.call("POST", "/weights_checker", request))["ranks"]
        return [rank["checksums"] for rank in sorted(ranks, key=_placement)]  # Data-parallel ones answer in any order.

    async def load_adapter(self, folder: Path) -> None:
        await self.call("POST", "/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self.call("POST", "/unload_lora_adapter", {"lora_name": name})

    async def lend_memory(self, lent: bool) -> None:
        await self.call("POST", f"/{'release' if lent else 'resume'}_memory_occupation", {})

    def _request(
        self, prompt: Ids, sampling: Sampling, stop_ids: list[int], alternatives: int, stream: bool, adapter: str | None
    ) -> dict[str, Any]:
        return {
            "rid": secrets.token_hex(16),
            "input_ids": prompt,
            "sampling_params": _sampling_params(sampling, stop_ids),
            "return_logprob": True,
            "top_logprobs_num": alternatives,
            "stream": stream,
        } | ({"lora_path": adapter} if adapter else {})

    def _absorb(self, generation: Generation, data: bytes, request: dict[str, Any]) -> None:
        chunk = _decode_chunk(data)
        self._check_chunk(chunk.error, data)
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
        if meta.weight_version is not None:
            generation.versions += [self._version(meta.weight_version)] * (
                len(generation.ids) - len(generation.versions)
            )
        if meta.finish_reason is not None:
            self._finish(generation, meta, meta.finish_reason, request["sampling_params"].get("stop", []))

    def _finish(self, generation: Generation, meta: _Meta, reason: dict[str, Any], stops: list[str]) -> None:
        if reason["type"] == "abort":
            raise self._refusal(reason.get("status_code") or 500, f"aborted: {reason.get('message')}")
        if reason.get("matched") == _NAN and _NAN not in stops:
            raise Fault(f"The engine at {self.url} got NaN from the model.")
        self._label(generation, meta.weight_versions)
        generation.cached_tokens = meta.cached_tokens
        if meta.routed_experts:
            generation.routes = np.frombuffer(meta.routed_experts, "<i4").astype("<i2")
        if reason["type"] == "length":
            generation.finish_reason = "length"
        else:
            generation.finish_reason = "stop_string" if isinstance(reason.get("matched"), str) else "end"


def _placement(rank: dict[str, Any]) -> list[tuple[int, int, int]]:
    return [(runner["dp_rank"], runner["pp_rank"], runner["tp_rank"]) for runner in rank.get("parallelism_info", ())]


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
