"""The part of SGLang's HTTP API that we use, which our own engines speak too."""

import secrets
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from typing_extensions import override

from longrein.engines.clients.base import Checksums, EngineClient, EngineInfo, VersionSpan
from longrein.engines.generation import GenerateRequest, Generation
from longrein.telemetry.logs import warn_once
from longrein.types.errors import Fault
from longrein.types.turns import Ids

_NAN_STOP_STRING = "NaN happened"
"""On NaN, SGLang reports this as the stop string that matched, and writes in an end token that was not sampled."""
_GREEDY_VERIFIERS = ("cpu", "xpu")
"""The devices on which SGLang has no kernel that samples as it verifies drafts."""


class _SGLangMeta(msgspec.Struct, kw_only=True):
    completion_tokens: int = 0
    cached_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, Any]] = []
    """The logprob, the id and the text of each token."""
    output_top_logprobs: list[list[tuple[float, int, Any]]] = []
    finish_reason: dict[str, Any] | None = None
    weight_version: str | None = None
    """The version of this chunk's tokens."""
    weight_versions: list[VersionSpan] = []
    """The versions of the whole reply. They come with the last chunk."""
    routed_experts: bytes | None = None
    spec_num_proposed_drafts: int = 0
    spec_num_correct_drafts: int = 0


class _SGLangChunk(msgspec.Struct, kw_only=True):
    meta_info: _SGLangMeta = msgspec.field(default_factory=_SGLangMeta)
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_SGLangChunk).decode


class SGLangClient(EngineClient):
    """A client of SGLang, of the built-in engine or of the scripted one."""

    api = "sglang"
    generate_route = "/generate"
    _checker_route = "/weights_checker"

    @override
    async def info(self) -> EngineInfo:
        server = await self.call("GET", "/server_info")
        self._check_speculation(server)
        return EngineInfo(
            context_length=server["max_req_input_len"],
            dtype=server["dtype"],
            version=self._parse_version(await self.weight_version()),
            returns_routed_experts=server.get("enable_return_routed_experts", False),
        )

    @override
    async def pause(self, *, keep_kv: bool) -> None:
        await self.call("POST", "/pause_generation", {"mode": "in_place" if keep_kv else "retract"})

    @override
    async def load_weights(self, folder: Path, version: int, *, keep_kv: bool) -> None:
        update = {"model_path": str(folder), "weight_version": str(version), "flush_cache": not keep_kv}
        await self.call("POST", "/update_weights_from_disk", update)

    @override
    async def resume(self) -> None:
        await self.call("POST", "/continue_generation", {})

    @override
    async def weight_version(self) -> str:
        model = await self.call("GET", "/model_info")
        return str(model["weight_version"])

    @override
    async def checksums(self, names: list[str] | None, *, with_draft: bool = False) -> list[Checksums]:
        request = {"action": "raw_checksum", "names": names, "selector": "all" if with_draft else "target"}
        answer = await self.call("POST", self._checker_route, request)
        ranks = sorted(answer["ranks"], key=_placement)  # Data-parallel ranks answer in any order.
        return [rank["checksums"] for rank in ranks]

    @override
    async def load_adapter(self, folder: Path) -> None:
        await self.call("POST", "/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    @override
    async def unload_adapter(self, name: str) -> None:
        await self.call("POST", "/unload_lora_adapter", {"lora_name": name})

    @override
    async def offload(self) -> None:
        await self.pause(keep_kv=False)  # Otherwise SGLang refuses while any request is open.
        await self.call("POST", "/release_memory_occupation", {})

    @override
    async def onload(self) -> None:
        await self.call("POST", "/resume_memory_occupation", {})
        await self.resume()

    def _check_speculation(self, server: dict[str, Any]) -> None:
        """Refuse a server whose speculative decoding draws tokens from another distribution than its logprobs'."""
        if not server.get("speculative_algorithm"):
            return
        if server["device"] in _GREEDY_VERIFIERS:
            raise Fault(
                f"The SGLang at {self.url} decodes speculatively on the device {server['device']!r}, where it takes "
                "the likeliest token whatever the temperature. Remove engine.draft_tokens, or --speculative-algorithm."
            )
        for key in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
            if server[key] < 1:
                raise Fault(
                    f"The SGLang at {self.url} accepts drafts that the model would not have sampled. Start it without "
                    f"--{key.replace('_', '-')}."
                )

    def _request_body(self, request: GenerateRequest, prompt_ids: Ids, *, stream: bool) -> dict[str, Any]:
        body = {
            "rid": secrets.token_hex(16),
            "input_ids": prompt_ids,
            "sampling_params": _sampling_params(request),
            "return_logprob": True,
            "top_logprobs_num": request.alternatives,
            "stream": stream,
        }
        if request.adapter:
            body["lora_path"] = request.adapter
        return body

    def _add_chunk(self, generation: Generation, data: bytes, request: GenerateRequest) -> None:
        chunk = _decode_chunk(data)
        self._raise_chunk_error(chunk.error, data)
        meta = chunk.meta_info
        # The count is always cumulative. The lists are too, unless the engine streams incrementally.
        new_tokens = meta.completion_tokens - len(generation.ids)
        repeated = len(meta.output_token_logprobs) - new_tokens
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
        for likeliest in meta.output_top_logprobs[repeated:]:
            generation.alternatives.append([(logprob, token) for logprob, token, _ in likeliest])
        if meta.weight_version is not None:
            without_version = len(generation.ids) - len(generation.versions)
            generation.versions += [self._parse_version(meta.weight_version)] * without_version
        if meta.finish_reason is not None:
            self._finish(generation, meta, meta.finish_reason, request)

    def _finish(
        self, generation: Generation, meta: _SGLangMeta, reason: dict[str, Any], request: GenerateRequest
    ) -> None:
        if reason["type"] == "abort":
            raise self._error_for(reason.get("status_code") or 500, f"aborted: {reason.get('message')}")
        matched = reason.get("matched")
        if matched == _NAN_STOP_STRING and matched not in request.sampling.stop:
            raise Fault(f"The engine at {self.url} got NaN from the model.")
        self._set_versions(generation, meta.weight_versions)
        generation.cached_tokens = meta.cached_tokens
        generation.proposed_drafts = meta.spec_num_proposed_drafts
        generation.accepted_drafts = meta.spec_num_correct_drafts
        if meta.routed_experts:
            generation.routed_experts = np.frombuffer(meta.routed_experts, "<i4").astype("<i2")
        if reason["type"] == "length":
            generation.finish_reason = "length"
        elif isinstance(matched, str):
            generation.finish_reason = "stop_string"
        else:
            generation.finish_reason = "end"


class BuiltinClient(SGLangClient):
    """A client for the built-in engine's sidecar. It asks for a faster hash, as SHA-256 would lengthen pauses."""

    checksum_hash = "xxh3"
    _checker_route = f"/weights_checker?algorithm={checksum_hash}"


def _placement(rank: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Return a rank's place in data, pipeline and tensor parallelism, to sort ranks by."""
    return [(runner["dp_rank"], runner["pp_rank"], runner["tp_rank"]) for runner in rank.get("parallelism_info", ())]


def _sampling_params(request: GenerateRequest) -> dict[str, Any]:
    sampling = request.sampling
    params = {
        "max_new_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "stop_token_ids": request.stop_ids,
        "stop": list(sampling.stop) or None,
        "sampling_seed": sampling.seed,
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "logit_bias": sampling.logit_bias,
        "json_schema": sampling.json_schema,
    }
    return {name: value for name, value in params.items() if value is not None}
