"""Replies in SGLang's shape, as our own engines give them."""

import itertools
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sampled:
    token: int
    logprob: float
    alternatives: list[tuple[float, int]]
    version: str
    finish_reason: dict[str, Any] | None


def chunk_of(prompt_tokens: int, cached_tokens: int, tokens: list[Sampled], count: int) -> dict[str, Any]:
    """The chunk that carries the last `count` of the tokens so far."""
    new = tokens[-count:]
    meta: dict[str, Any] = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(tokens),
        "cached_tokens": cached_tokens,
        "output_token_logprobs": [(sampled.logprob, sampled.token, None) for sampled in new],
        "weight_version": tokens[-1].version,
        "finish_reason": tokens[-1].finish_reason,
    }
    if tokens[-1].alternatives:
        meta["output_top_logprobs"] = [[(*pair, None) for pair in sampled.alternatives] for sampled in new]
    if tokens[-1].finish_reason is not None:
        meta["weight_versions"], start = [], 0
        for version, run in itertools.groupby(sampled.version for sampled in tokens):
            end = start + len(list(run))
            meta["weight_versions"].append({"version": version, "start": start, "end": end})
            start = end
    return {"output_ids": [sampled.token for sampled in new], "meta_info": meta}
