"""Replies in SGLang's shape, as the built-in engine and the scripted one give them."""

import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from longrein.runtime.http import unless_disconnected


@dataclass(frozen=True, kw_only=True)
class SampledToken:
    """One token of a reply."""

    token: int
    logprob: float
    alternatives: list[tuple[float, int]]
    """The likeliest (logprob, id) pairs at its position, if they were asked for."""
    version: str
    finish_reason: dict[str, Any] | None
    """Why the reply ends here, in SGLang's form, or None if it goes on."""
    proposed_drafts: int = 0
    """How many tokens of the reply a draft head has guessed so far."""
    accepted_drafts: int = 0
    """How many of those guesses were right."""


def chunk_of(prompt_tokens: int, cached_tokens: int, tokens: list[SampledToken], count: int) -> dict[str, Any]:
    """Build the chunk that carries the last `count` of a reply's tokens so far."""
    carried = tokens[-count:]
    last = tokens[-1]
    meta: dict[str, Any] = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(tokens),
        "cached_tokens": cached_tokens,
        "output_token_logprobs": [(sampled.logprob, sampled.token, None) for sampled in carried],
        "weight_version": last.version,
        "finish_reason": last.finish_reason,
    }
    if last.alternatives:
        meta["output_top_logprobs"] = [[(*pair, None) for pair in sampled.alternatives] for sampled in carried]
    if last.finish_reason is not None:
        meta["weight_versions"] = _version_spans(tokens)
        if last.proposed_drafts:
            meta["spec_num_proposed_drafts"] = last.proposed_drafts
            meta["spec_num_correct_drafts"] = last.accepted_drafts
    return {"output_ids": [sampled.token for sampled in carried], "meta_info": meta}


async def chunks_response(request: Request, chunks: AsyncIterator[dict[str, Any]], *, stream: bool) -> Response:
    """Answer `/generate` with the chunks as server-sent events, or else with the one chunk that has the whole reply."""
    if stream:
        events = (b"data: %s\n\n" % msgspec.json.encode(chunk) async for chunk in chunks)
        return StreamingResponse(events, media_type="text/event-stream")
    whole = await unless_disconnected(request, anext(chunks))
    return Response(msgspec.json.encode(whole), media_type="application/json")


def _version_spans(tokens: list[SampledToken]) -> list[dict[str, Any]]:
    spans = []
    start = 0
    for version, run in itertools.groupby(sampled.version for sampled in tokens):
        end = start + len(list(run))
        spans.append({"version": version, "start": start, "end": end})
        start = end
    return spans
