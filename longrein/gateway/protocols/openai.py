"""What OpenAI's chat and text completions share: sampling fields, usage and the shape of a reply."""

import secrets
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from longrein.core.errors import RequestError
from longrein.core.turns import Sampling, Turn
from longrein.engines.client import Generation
from longrein.gateway.calls import Answer

DONE = b"data: [DONE]\n\n"
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class CompletionFields(msgspec.Struct, kw_only=True):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**30)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOPS)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    # Other servers' settings, which would change the reply.
    min_p: float | None = None
    repetition_penalty: float | None = None
    # These have no bearing on a reply.
    model: Any = None
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling(self) -> Sampling:
        refuse(min_p=self.min_p, repetition_penalty=self.repetition_penalty not in (None, 1))
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        if any(len(each) > MAX_STOP_LENGTH for each in stop):
            raise RequestError(f"A stop string may have at most {MAX_STOP_LENGTH} characters.", param="stop")
        # Engines decode greedily below this temperature, and a top_p of 0 leaves one token.
        greedy = self.top_p == 0 or (self.temperature is not None and self.temperature < 1e-6)
        return Sampling(
            max_tokens=self.max_tokens,
            temperature=0.0 if greedy else self.temperature or 1.0,
            top_p=self.top_p or 1.0,
            top_k=self.top_k if self.top_k and self.top_k > 0 else None,
            seed=None if self.seed is None else self.seed % 2**62,
            stop=stop,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=self.logit_bias or None,
        )


def refuse(**fields: object) -> None:
    """Raises for the first of these that is set."""
    for name, value in fields.items():
        if value:
            raise RequestError(f"`{name}` cannot be honoured by this gateway. Leave it out.", param=name)


def envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def finish_reason(turn: Turn) -> str:
    return "length" if turn.finish_reason == "length" else "tool_calls" if turn.reply.calls else "stop"


def usage(answers: list[Answer]) -> dict[str, Any]:
    prompt, sampled = answers[0].turn.prompt_length, sum(len(answer.turn.sampled) for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        "prompt_tokens_details": {"cached_tokens": answers[0].generation.cached_tokens},
    }


def visible_length(generation: Generation) -> int:
    """The tokens that have logprobs in a reply: all but the one that ended it."""
    return len(generation.ids) - (generation.finish_reason == "end")
