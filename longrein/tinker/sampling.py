"""One `sample` request, which is also what `compute_logprobs` sends."""

import asyncio
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tinker import types

from longrein.engines.generation import GenerateRequest, Generation
from longrein.engines.router import SessionAffinity
from longrein.gateway.token_policy import Engines
from longrein.tinker.protocol import Datum, Float32Array, ScoreTokens
from longrein.tinker.samplers import Samplers
from longrein.tinker.wire import NO_STABLE_REINFORCE, TEXT_ONLY, Limits, write_samples
from longrein.trainer.worker_group import WorkerGroup
from longrein.types.errors import RequestError
from longrein.types.inputs import ModelInput
from longrein.types.turns import Ids, Sampling

MOST_SAMPLES, _MOST_ALTERNATIVES = 4096, 20


async def sample(
    request: types.SampleRequest, exported: Path | None, samplers: Samplers, workers: WorkerGroup, limits: Limits
) -> bytes:
    _check(request)
    prompt = limits.tokens(request.prompt.to_ints(), "The prompt")
    sampling, stop_ids = _sampling(request.sampling_params, len(prompt), limits)
    if request.sampling_params.stop is None:
        stop_ids = samplers.listed[0].model.stop_ids
    engines, endless = samplers.engines(exported), request.sampling_params.stop == []
    async with asyncio.TaskGroup() as group:
        drawing = [
            group.create_task(
                _draw(engines, prompt, _nth(sampling, n), stop_ids, request.topk_sample_logprobs, endless)
            )
            for n in range(request.num_samples)
        ]
        scores = (
            await _score(workers, exported, prompt, request.prompt_logprobs_last_n) if request.prompt_logprobs else None
        )
    return write_samples([each.result() for each in drawing], scores)


def _check(request: types.SampleRequest) -> None:
    if request.record_stability_info:
        raise RequestError(NO_STABLE_REINFORCE)
    for key in ("topk_prompt_logprobs", "target_prompt_logprobs", "prompt_alt_tokens_k"):
        if getattr(request, key):
            raise RequestError(f"This server has no {key}. A training client's `forward` scores any [N, K] targets.")
    if not (0 < request.num_samples <= MOST_SAMPLES and 0 <= request.topk_sample_logprobs <= _MOST_ALTERNATIVES):
        raise RequestError(f"Ask for 1 to {MOST_SAMPLES} samples, and up to {_MOST_ALTERNATIVES} topk_sample_logprobs.")
    if any(chunk.type != "encoded_text" for chunk in request.prompt.chunks):
        raise RequestError(TEXT_ONLY)


def _sampling(params: types.SamplingParams, used: int, limits: Limits) -> tuple[Sampling, list[int]]:
    """And the ids to stop on."""
    most = limits.context - used if params.max_tokens is None else params.max_tokens
    if not 0 < most <= limits.context - used:
        raise RequestError(
            f"max_tokens must be at least 1, and fit with the prompt's {used} in the context of {limits.context}."
        )
    if not (params.temperature >= 0 and 0 < params.top_p <= 1 and (params.top_k == -1 or params.top_k > 0)):
        raise RequestError("temperature must be at least 0, top_p above 0 and at most 1, and top_k positive or -1.")
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or ()
    texts, ids = tuple(each for each in stops if isinstance(each, str)), [e for e in stops if isinstance(e, int)]
    top_k = None if params.top_k == -1 else params.top_k
    return Sampling(most, params.temperature, params.top_p, top_k, params.seed, texts), ids


def _nth(sampling: Sampling, number: int) -> Sampling:
    """With a seed that shares no draw with those of a client's other seeds."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=int(np.random.SeedSequence([sampling.seed % 2**64, number]).generate_state(1)[0]))


async def _draw(
    engines: Engines, prompt: Ids, sampling: Sampling, stop_ids: list[int], alternatives: int, endless: bool
) -> Generation:
    """Engines stop at the end of a text, so an `endless` reply is asked to go on from there."""
    done, seat, most = Generation(), SessionAffinity(task=ModelInput(prompt).digest()), sampling.max_tokens or 0
    while len(done.ids) < most:
        given, left = ModelInput(prompt).followed_by(done.ids), replace(sampling, max_tokens=most - len(done.ids))
        request = GenerateRequest(
            prompt=given, sampling=_nth(left, len(done.ids)), stop_ids=stop_ids, alternatives=alternatives
        )
        done += await engines.generate(request, seat)
        if not endless:
            return done
    done.finish_reason = "length"
    return done


async def _score(workers: WorkerGroup, exported: Path | None, prompt: Ids, last: int | None) -> Float32Array:
    """By the trainer, as not every engine gives a prompt's logprobs. NaN is what the client shows as None."""
    scores = np.full(len(prompt), np.nan, np.float32)
    if count := min(last or len(prompt), len(prompt) - 1):
        scores[-count:] = (
            await workers.call(
                ScoreTokens(datum=Datum(ids=prompt[:-1], targets=prompt[1:]), adapter_folder=exported), Float32Array
            )
        )[-count:]
    return scores
