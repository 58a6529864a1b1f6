"""What OpenAI's protocols share: the shape of an error, and the fields and chunks of chat and text completions."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, Any

from msgspec import Meta

from longrein.engines.generation import Generation
from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.fields import Shape, Unused
from longrein.gateway.protocols.protocol import Head, data_events
from longrein.gateway.requests import CompletionResult
from longrein.types.errors import LongreinError, RequestError
from longrein.types.turns import Sampling

Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Shape):
    include_usage: bool | None = None
    include_obfuscation: Unused = None


class Fields(Shape, kw_only=True):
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


class CompletionFields(Fields, kw_only=True):
    n: parsing.Replies | None = None
    max_tokens: parsing.Count | None = None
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
        parsing.refuse(min_p=self.min_p, repetition_penalty=self.repetition_penalty not in (None, 1))
        return parsing.sampling(
            max_tokens,
            self.temperature,
            self.top_p,
            self.top_k,
            [self.stop] if isinstance(self.stop, str) else self.stop,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            json_schema=json_schema,
        )


class ChoicesWriter(ABC):
    """A reply that is a list of choices."""

    def __init__(self, head: Head, fields: CompletionFields, prefix: str, kind: str) -> None:
        self.envelope = {
            "id": f"{prefix}-{head.call}",
            "object": kind,
            "created": int(time.time()),
            "model": head.model,
        }
        self._wants_usage = bool(fields.stream_options and fields.stream_options.include_usage)

    @abstractmethod
    def choice(self, index: int, answer: CompletionResult) -> dict[str, Any]: ...

    @abstractmethod
    def last_chunk(self, index: int, answer: CompletionResult) -> dict[str, Any]: ...

    def whole(self, answers: list[CompletionResult]) -> Any:
        choices = [self.choice(index, answer) for index, answer in enumerate(answers)]
        return {**self.envelope, "choices": choices, "usage": _usage(answers)}

    def chunks(self, *choices: dict[str, Any]) -> bytes:
        return data_events(*({**self.envelope, "choices": [choice]} for choice in choices))

    def closing(self, answers: list[CompletionResult]) -> bytes:
        last = self.chunks(*(self.last_chunk(index, answer) for index, answer in enumerate(answers)))
        usage = data_events({**self.envelope, "choices": [], "usage": _usage(answers)}) if self._wants_usage else b""
        return last + usage + b"data: [DONE]\n\n"

    def failure(self, error: LongreinError) -> bytes:
        return data_events(error_body(error))


def error_body(error: LongreinError) -> dict[str, Any]:
    if not isinstance(error, RequestError):
        return {"error": {"message": str(error), "type": "server_error", "param": None, "code": None}}
    kind = "authentication_error" if error.status == 401 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def finish_reason(answer: CompletionResult) -> str:
    return "length" if answer.finish_reason == "length" else "tool_calls" if answer.reply.calls else "stop"


def visible_length(generation: Generation) -> int:
    """The tokens that have logprobs in a reply: all but the one that ended it."""
    return len(generation.ids) - (generation.finish_reason == "end")


def _usage(answers: list[CompletionResult]) -> dict[str, Any]:
    prompt, sampled = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        "prompt_tokens_details": {"cached_tokens": answers[0].generation.cached_tokens},
    }
