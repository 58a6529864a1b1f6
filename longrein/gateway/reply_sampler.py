"""Sampling one reply, in several requests to the engine where a setting is meant for only a part of it.

An engine applies stop strings and a schema from the first token on. Both are meant for the answer alone, and not for
the reasoning before it or for a tool call. Each request continues the ids of the last, which the engine has cached.
"""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from longrein.engines.generation import Generation, OnTokens
from longrein.gateway.prompting import Prompted
from longrein.gateway.reply_decoder import Reading, start_of_text
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.formats import PLAIN
from longrein.tokenizer_alignment.parser import ReplyParser
from longrein.types.inputs import ModelInput
from longrein.types.messages import Message, Part, Reasoning
from longrein.types.turns import Sampling

Generate = Callable[[ModelInput, Sampling, OnTokens], Awaitable[Generation]]
PassOn = Callable[[list[Part], Generation], Awaitable[None]]
"""Gets the pieces of a reply that are new, and its tokens so far."""

_LOOK_AHEAD = 16
"""Enough tokens to tell whether reasoning or text comes next, after the markup of any format."""


@dataclass(frozen=True)
class SampledReply:
    generation: Generation
    sampling: Sampling
    """With the schema only if that has bound some tokens, and with how many came before those."""
    message: Message
    unsent: list[Part]
    """The pieces that have not been passed on. They wait until the turn is stored."""
    stop_string: str | None
    trimmed: bool
    malformed: int


class ReplySampler:
    def __init__(
        self,
        model: ChatModel,
        prompt: Prompted,
        sampling: Sampling,
        max_calls: int | None,
        generate: Generate,
        pass_on: PassOn | None,
    ) -> None:
        self._model = model
        self._prompt = prompt
        self._sampling = sampling
        self._max_calls = max_calls
        self._generate = generate
        self._pass_on = pass_on
        self._format = model.format if prompt.node else PLAIN
        self._is_draft = sampling.json_schema is not None
        """Whether the text that is being sampled will be taken back."""
        self._reading = self._new_reading(() if self._is_draft else sampling.stop)
        self._read_from = 0
        self._done = Generation()
        self._parts_sent = 0
        self._malformed_in_draft = 0

    async def sample(self) -> SampledReply:
        if self._sampling.json_schema is None:
            await self._sample_to_stop_string()
            self._finish_reading()
            return self._result(self._sampling)
        # Even with no reasoning, markup can come before the answer, such as the recipient that functionary names.
        if self._prompt.tools or self._format.reasoning or self._format.between_parts:
            await self._sample_draft()
            self._finish_reading()
            if self._draft_stands():
                return self._result(replace(self._sampling, json_schema=None))
            self._take_back_text()
        self._begin_bound_answer()
        await self._continue(self._sampling)
        self._finish_reading()
        return self._result(replace(self._sampling, schema_from=self._read_from))

    async def _sample_to_stop_string(self) -> None:
        """Goes on wherever the engine has stopped at a string outside the text."""
        if not (self._sampling.stop and (self._prompt.tools or self._format.reasoning)):
            await self._continue(self._sampling)
            return
        while self._has_more_to_say() and self._reading.stop_string is None:
            await self._sample_rest_of_reasoning(self._sampling)
            if self._has_more_to_say():
                await self._continue(self._sampling)
                if self._reading.is_in_text:
                    return
        if self._done.finish_reason == "stop_string" and self._reading.stop_string is None:
            self._done.finish_reason = "length"

    async def _sample_rest_of_reasoning(self, sampling: Sampling) -> None:
        if self._format.reasoning and self._reading.parser.is_in_reasoning:
            await self._continue(replace(sampling, stop=(self._format.reasoning.close,)))

    async def _sample_draft(self) -> None:
        """Samples with no schema, until it is known whether the model answers or calls a tool."""
        free = replace(self._sampling, json_schema=None, stop=())
        if self._prompt.tools:
            # A schema that the engine refuses must fail the first call, and not the last of a long episode.
            await self._generate(ModelInput(self._prompt.ids), replace(self._sampling, max_tokens=1), None)
            await self._continue(free)  # To its end, since text can come before a call.
            return
        while self._has_more_to_say() and not self._reading.first_text:
            await self._sample_rest_of_reasoning(free)
            if self._has_more_to_say():
                await self._continue(replace(free, max_tokens=_LOOK_AHEAD))
        if self._done.finish_reason == "stop_string":
            self._done.finish_reason = "length"

    def _draft_stands(self) -> bool:
        """Whether the draft is the reply: it has a call, or it has used up its tokens before any answer."""
        if self._reading.message().calls:
            return True
        return self._done.finish_reason == "length" and (
            self._reading.parser.malformed_calls > 0 or not self._reading.first_text
        )

    def _take_back_text(self) -> None:
        self._malformed_in_draft = self._reading.parser.malformed_calls
        done = self._done
        ids = done.ids[:-1] if done.finish_reason == "end" else done.ids
        kept = start_of_text(ids, lambda: self._new_reading(()), self._model.vocabulary)
        self._done = Generation(
            ids=ids[:kept],
            logprobs=done.logprobs[:kept],
            alternatives=done.alternatives[:kept],
            versions=done.versions[:kept],
            cached_tokens=done.cached_tokens,
        )

    def _begin_bound_answer(self) -> None:
        """What the schema binds is text, even where it looks like a call."""
        detokenizer = Detokenizer(self._model.vocabulary)
        parser = ReplyParser(PLAIN, "", None)
        self._reading = Reading(detokenizer, parser, self._sampling.stop, _opening_reasoning(self._reading.parts))
        self._read_from = len(self._done.ids)
        self._is_draft = False

    def _has_more_to_say(self) -> bool:
        return self._done.finish_reason != "end" and len(self._done.ids) != self._sampling.max_tokens

    async def _continue(self, sampling: Sampling) -> None:
        """One request to the engine. Its `max_tokens` is cut to what the reply has left."""
        prompt = ModelInput(self._prompt.ids)
        count = len(self._done.ids)
        assert sampling.max_tokens and self._sampling.max_tokens
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self._sampling.max_tokens - count))
        if count:
            prompt = prompt.followed_by(self._done.ids)
            if sampling.seed is not None:  # The same seed would repeat the draws of the first request.
                sampling = replace(sampling, seed=(sampling.seed + (count << 32)) % 2**62)
        self._done += await self._generate(prompt, sampling, self._on_tokens if self._pass_on else None)
        if self._done.finish_reason != "end":
            self._reading.feed(self._done.ids[self._read_from :])

    async def _on_tokens(self, more: Generation) -> None:
        assert self._pass_on is not None
        so_far = self._done + more
        self._reading.feed(so_far.ids[self._read_from :])
        new = self._reading.parts[self._parts_sent :]
        if self._is_draft:
            new = _opening_reasoning(new)
        self._parts_sent += len(new)
        await self._pass_on(new, Generation() if self._is_draft else so_far)

    def _new_reading(self, stops: tuple[str, ...]) -> Reading:
        prompt = self._prompt
        detokenizer = Detokenizer(self._model.vocabulary, None if prompt.node else prompt.ids)
        parser = ReplyParser(self._format, prompt.end, prompt.tools, self._max_calls)
        return Reading(detokenizer, parser, stops, parser.feed(prompt.prefill))

    def _finish_reading(self) -> None:
        self._reading.finish(self._done.ids[self._read_from :], ended=self._done.finish_reason == "end")

    def _result(self, sampling: Sampling) -> SampledReply:
        reading = self._reading
        return SampledReply(
            generation=self._done,
            sampling=sampling,
            message=reading.message(),
            unsent=reading.parts[self._parts_sent :],
            stop_string=reading.stop_string,
            trimmed=reading.stop_string is not None or reading.parser.surplus_calls > 0,
            malformed=self._malformed_in_draft + reading.parser.malformed_calls,
        )


def _opening_reasoning(parts: list[Part]) -> list[Part]:
    return list(itertools.takewhile(lambda part: isinstance(part, Reasoning), parts))
