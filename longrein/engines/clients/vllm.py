"""vLLM's HTTP API, with token ids in and out. Updates go through its development routes."""

from pathlib import Path
from typing import Any

import msgspec

from longrein.engines.clients.base import Checksums, EngineClient, EngineInfo, Generation, Span
from longrein.types.errors import Fault
from longrein.types.turns import Ids, Sampling, as_ids


class _Logprobs(msgspec.Struct):
    tokens: list[str] = []
    """Each is "token_id:N". Asking for the ids as numbers would have the whole prompt sent back."""
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []


class _Choice(msgspec.Struct):
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[Span] | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class VllmClient(EngineClient):
    api, route = "vllm", "/v1/completions"

    async def info(self) -> EngineInfo:
        """A server tells its settings only on the development routes, so what matters is tried out."""
        model = (await self.call("GET", "/v1/models"))["data"][0]
        plain, hot = [await self.generate(as_ids([0]), Sampling(1, heat), [], alternatives=2) for heat in (1, 2)]
        gaps = [best - second for [[(best, _), (second, _)]] in (plain.alternatives, hot.alternatives)]
        if gaps[1] > 0.75 * gaps[0] > 0:
            raise Fault(
                f"The vLLM at {self.url} gives logprobs from before the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        try:
            config = (await self.call("GET", "/server_info?config_format=json"))["vllm_config"]
            dtype = config["model_config"]["dtype"].removeprefix("torch.")
        except Fault:
            dtype = "unknown"  # An audit then allows for bf16.
        return EngineInfo(model["max_model_len"], dtype, hot.versions[0])

    async def pause(self, keep_kv: bool) -> None:
        await self.call("POST", f"/pause?mode=keep&clear_cache={not keep_kv}")

    async def load_weights(self, folder: Path, version: int, keep_kv: bool) -> None:
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self.call("POST", "/collective_rpc", update)
        await self.call("POST", "/update_weight_version", {"new_version": str(version)})

    async def resume(self) -> None:
        await self.call("POST", "/resume")

    async def checksums(self, names: list[str] | None) -> list[Checksums]:
        """It always hashes every tensor. Each name starts with its rank's, as in "dp0:pp0:pcp0:tp1:"."""
        ranks: dict[str, Checksums] = {}
        for key, checksum in (await self.call("POST", "/weight_checker", {"action": "checksum"}))["checksums"].items():
            rank, _, name = key.rpartition(":")
            ranks.setdefault(rank, {})[name] = checksum
        return [ranks[rank] for rank in sorted(ranks)]

    async def load_adapter(self, folder: Path) -> None:
        await self.call("POST", "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self.call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def lend_memory(self, lent: bool) -> None:
        await self.call("POST", "/sleep?level=1" if lent else "/wake_up")

    def _request(
        self, prompt: Ids, sampling: Sampling, stop_ids: list[int], alternatives: int, stream: bool, adapter: str | None
    ) -> dict[str, Any]:
        # Whatever is left out would be taken from the model's generation_config.json.
        body = {
            "model": adapter,
            "prompt": prompt,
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
            "stop_token_ids": stop_ids,
            # It looks for stop strings in the decoded text, and the end of reasoning is often a special token.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "structured_outputs": {"json": sampling.json_schema} if sampling.json_schema else None,
            "logprobs": alternatives,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
            "stream": stream,
            "stream_options": {"include_usage": True} if stream else None,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _absorb(self, generation: Generation, data: bytes, request: dict[str, Any]) -> None:
        chunk = _decode_chunk(data)
        self._check_chunk(chunk.error, data)
        if chunk.usage and chunk.usage.prompt_tokens_details:
            generation.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0
        for choice in chunk.choices:
            new = choice.logprobs or _Logprobs()
            generation.ids += map(_id_of, new.tokens)
            generation.logprobs += new.token_logprobs
            for top in new.top_logprobs if request["logprobs"] else ():  # It has the sampled token too.
                pairs = sorted(((logprob, _id_of(token)) for token, logprob in top.items()), reverse=True)
                generation.alternatives.append(pairs[: request["logprobs"]])
            if choice.finish_reason is None:
                continue
            if choice.finish_reason not in ("stop", "length"):
                raise self._refusal(500, f"it ended a reply with {choice.finish_reason!r}")
            self._label(generation, choice.weight_versions)
            if choice.finish_reason == "length":
                generation.finish_reason = "length"
            else:
                generation.finish_reason = "stop_string" if isinstance(choice.stop_reason, str) else "end"


def _id_of(token: str) -> int:
    return int(token.removeprefix("token_id:"))
