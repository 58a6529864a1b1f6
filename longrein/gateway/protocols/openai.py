"""What OpenAI's protocols share: the shape of an error, and the fields and chunks of chat and text completions."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, Any

from msgspec import Meta

from longrein.engines.generation import Generation
from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.fields import Unused, WireObject
from longrein.gateway.protocols.protocol import ReplyContext, data_events
from longrein.gateway.requests import CompletionResult
from longrein.types.errors import LongreinError, RequestError
from longrein.types.turns import Sampling

Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(WireObject):
    include_usage: bool | None = None
    include_obfuscation: Unused = None


class OpenAIFields(WireObject, kw_only=True):
    """The fields that all of OpenAI's protocols have."""

    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: parsing.Temperature | None = None
    top_p: parsing.TopP | None = None
    model: Any = None
    metadata: Unused = None
    prompt_cache_key: Unused = None
    prompt_cache_retention: Unused = None
    safety_identifier: Unused = None
    service_tier: Unused = None
    store: Unused = None
    user: Unused = None


class CompletionFields(OpenAIFields, kw_only=True):
    """The fields that chat completions and text completions share."""

    n: parsing.Replies | None = None
    max_tokens: parsing.PositiveCount | None = None
    top_k: parsing.TopK | None = None
    seed: int | None = None
    stop: str | parsing.Stops | None = None
    presence_penalty: parsing.Penalty | None = None
    frequency_penalty: parsing.Penalty | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    # Other servers' settings, which would change the reply.
    min_p: float | None = None
    repetition_penalty: float | None = None

    def sampling(self, max_tokens: int | None, json_schema: str | None = None) -> Sampling:
        """Translate the sampling fields."""
        parsing.refuse(min_p=self.min_p, repetition_penalty=self.repetition_penalty not in (None, 1))
        return parsing.sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            json_schema=json_schema,
        )


class ChoicesWriter(ABC):
    """The part of a `ReplyWriter` that chat and text completions share, in which a reply is a list of choices."""

    def __init__(self, context: ReplyContext, fields: CompletionFields, prefix: str, kind: str) -> None:
        self.envelope = {
            "id": f"{prefix}-{context.call_id}",
            "object": kind,
            "created": int(time.time()),
            "model": context.model,
        }
        self._wants_usage = bool(fields.stream_options and fields.stream_options.include_usage)

    @abstractmethod
    def choice(self, index: int, result: CompletionResult) -> dict[str, Any]:
        """Write one whole choice."""

    @abstractmethod
    def last_chunk(self, index: int, result: CompletionResult) -> dict[str, Any]:
        """Write the chunk that ends one choice of a stream."""

    def whole(self, results: list[CompletionResult]) -> Any:
        """Return the body of a response that is not streamed."""
        choices = [self.choice(index, result) for index, result in enumerate(results)]
        return {**self.envelope, "choices": choices, "usage": _usage(results)}

    def chunks(self, *choices: dict[str, Any]) -> bytes:
        """Encode an event for each chunk of a choice."""
        return data_events(*({**self.envelope, "choices": [choice]} for choice in choices))

    def closing(self, results: list[CompletionResult]) -> bytes:
        """End a stream."""
        last = self.chunks(*(self.last_chunk(index, result) for index, result in enumerate(results)))
        usage = data_events({**self.envelope, "choices": [], "usage": _usage(results)}) if self._wants_usage else b""
        return last + usage + b"data: [DONE]\n\n"

    def failure(self, error: LongreinError) -> bytes:
        """End a stream with an error."""
        return data_events(error_body(error))


def error_body(error: LongreinError) -> dict[str, Any]:
    """Put an error in OpenAI's form."""
    if not isinstance(error, RequestError):
        return {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
    kind = "authentication_error" if error.status == 401 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def finish_reason(result: CompletionResult) -> str:
    """Say in OpenAI's words why a reply has ended."""
    if result.finish_reason == "length":
        return "length"
    return "tool_calls" if result.reply.calls else "stop"


def visible_length(generation: Generation) -> int:
    """Count the tokens that have logprobs in a reply: all but the one that ended it."""
    if generation.finish_reason == "end":
        return len(generation.ids) - 1
    return len(generation.ids)


def _usage(results: list[CompletionResult]) -> dict[str, Any]:
    prompt = results[0].prompt_tokens
    sampled = sum(result.completion_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        "prompt_tokens_details": {"cached_tokens": results[0].generation.cached_tokens},
    }
