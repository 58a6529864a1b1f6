"""Sampling one reply, in several requests to the engine where a setting is meant for only a part of it.

An engine applies stop strings and a schema from the first token on. Both are meant for the answer alone, and not for
the reasoning before it or for a tool call. Each request continues the ids of the last, which the engine has cached.
"""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from longrein.engines.generation import Generation, OnTokens
from longrein.gateway.policies import OnParts
from longrein.gateway.prompting import Prompt
from longrein.gateway.reply_decoder import ReplyDecoder, start_of_text
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.formats import PLAIN
from longrein.tokenizer_alignment.parser import ReplyParser
from longrein.types.inputs import ModelInput
from longrein.types.messages import Message, Part, Reasoning
from longrein.types.turns import Sampling

Generate = Callable[[ModelInput, Sampling, OnTokens], Awaitable[Generation]]

_LOOK_AHEAD = 16
"""Enough tokens to tell whether reasoning or text comes next, after the markup of any format."""


@dataclass(frozen=True, kw_only=True)
class SampledReply:
    """One reply, as tokens and as a parsed message."""

    generation: Generation
    sampling: Sampling
    """The settings as applied: with the schema only if that has bound some tokens, and how many came before those."""
    message: Message
    unsent: list[Part]
    """The pieces that have not been passed on. They wait until the turn is stored."""
    stop_string: str | None
    trimmed: bool
    malformed_calls: int


class ReplySampler:
    """The sampling of one reply.

    Most replies take one request. With stop strings, reasoning is sampled apart from the rest, so that a stop string in
    it ends nothing. With a schema, a draft is first sampled freely. If the draft calls a tool, it stands. Otherwise its
    text is taken back, and sampled again under the schema after the same reasoning.
    """

    def __init__(
        self,
        *,
        model: ChatModel,
        prompt: Prompt,
        sampling: Sampling,
        max_calls: int | None,
        generate: Generate,
        on_parts: OnParts | None,
    ) -> None:
        self._model = model
        self._prompt = prompt
        self._sampling = sampling
        self._max_calls = max_calls
        self._generate = generate
        self._on_parts = on_parts
        self._format = model.format if prompt.node else PLAIN
        self._is_draft = sampling.json_schema is not None
        """Whether the text that is being sampled will be taken back."""
        self._decoder = self._new_decoder(() if self._is_draft else sampling.stop)
        self._decode_from = 0
        self._generation = Generation()
        self._parts_sent = 0
        self._malformed_in_draft = 0

    async def sample(self) -> SampledReply:
        """Sample the reply to its end."""
        if self._sampling.json_schema is None:
            await self._sample_to_stop_string()
            self._finish_decoding()
            return self._result(self._sampling)
        # Even with no reasoning, markup can come before the answer, such as the recipient that functionary names.
        if self._prompt.tools or self._format.reasoning or self._format.between_parts:
            await self._sample_draft()
            self._finish_decoding()
            if self._draft_stands():
                return self._result(replace(self._sampling, json_schema=None))
            self._take_back_text()
        self._begin_bound_answer()
        await self._continue(self._sampling)
        self._finish_decoding()
        return self._result(replace(self._sampling, schema_from=self._decode_from))

    async def _sample_to_stop_string(self) -> None:
        """Sample, and go on wherever the engine has stopped at a string outside the text."""
        if not (self._sampling.stop and (self._prompt.tools or self._format.reasoning)):
            await self._continue(self._sampling)
            return
        while self._can_continue() and self._decoder.stop_string is None:
            await self._sample_rest_of_reasoning(self._sampling)
            if self._can_continue():
                await self._continue(self._sampling)
                if self._decoder.is_in_text:
                    return
        if self._generation.finish_reason == "stop_string" and self._decoder.stop_string is None:
            self._generation.finish_reason = "length"

    async def _sample_rest_of_reasoning(self, sampling: Sampling) -> None:
        if self._format.reasoning and self._decoder.parser.is_in_reasoning:
            await self._continue(replace(sampling, stop=(self._format.reasoning.close,)))

    async def _sample_draft(self) -> None:
        """Sample with no schema, until it is known whether the model answers or calls a tool."""
        unbound = replace(self._sampling, json_schema=None, stop=())
        if self._prompt.tools:
            # A schema that the engine refuses must fail the first call, and not the last of a long episode.
            await self._generate(ModelInput(self._prompt.ids), replace(self._sampling, max_tokens=1), None)
            await self._continue(unbound)  # To its end, since text can come before a call.
            return
        while self._can_continue() and not self._decoder.first_text:
            await self._sample_rest_of_reasoning(unbound)
            if self._can_continue():
                await self._continue(replace(unbound, max_tokens=_LOOK_AHEAD))
        if self._generation.finish_reason == "stop_string":
            self._generation.finish_reason = "length"

    def _draft_stands(self) -> bool:
        """Check whether the draft is the reply: it has a call, or it has used up its tokens before any answer."""
        if self._decoder.message().calls:
            return True
        if self._generation.finish_reason != "length":
            return False
        return self._decoder.parser.malformed_calls > 0 or not self._decoder.first_text

    def _take_back_text(self) -> None:
        self._malformed_in_draft = self._decoder.parser.malformed_calls
        draft = self._generation
        ids = draft.ids[:-1] if draft.finish_reason == "end" else draft.ids
        kept = start_of_text(ids, lambda: self._new_decoder(()), self._model.vocabulary)
        self._generation = Generation(
            ids=ids[:kept],
            logprobs=draft.logprobs[:kept],
            alternatives=draft.alternatives[:kept],
            versions=draft.versions[:kept],
            cached_tokens=draft.cached_tokens,
        )

    def _begin_bound_answer(self) -> None:
        """Decode from here on as plain text, since what a schema binds is text even where it looks like a call."""
        detokenizer = Detokenizer(self._model.vocabulary)
        parser = ReplyParser(PLAIN, "", None)
        self._decoder = ReplyDecoder(detokenizer, parser, self._sampling.stop, _opening_reasoning(self._decoder.parts))
        self._decode_from = len(self._generation.ids)
        self._is_draft = False

    def _can_continue(self) -> bool:
        return self._generation.finish_reason != "end" and len(self._generation.ids) != self._sampling.max_tokens

    async def _continue(self, sampling: Sampling) -> None:
        """Send the engine one request, with its `max_tokens` cut to what the reply has left."""
        prompt = ModelInput(self._prompt.ids)
        count = len(self._generation.ids)
        assert sampling.max_tokens and self._sampling.max_tokens
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self._sampling.max_tokens - count))
        if count:
            prompt = prompt.followed_by(self._generation.ids)
            if sampling.seed is not None:  # The same seed would repeat the draws of the first request.
                sampling = replace(sampling, seed=(sampling.seed + (count << 32)) % 2**62)
        self._generation += await self._generate(prompt, sampling, self._on_tokens if self._on_parts else None)
        if self._generation.finish_reason != "end":
            self._decoder.feed(self._generation.ids[self._decode_from :])

    async def _on_tokens(self, more: Generation) -> None:
        assert self._on_parts is not None
        so_far = self._generation + more
        self._decoder.feed(so_far.ids[self._decode_from :])
        new_parts = self._decoder.parts[self._parts_sent :]
        if self._is_draft:
            new_parts = _opening_reasoning(new_parts)
        self._parts_sent += len(new_parts)
        await self._on_parts(new_parts, Generation() if self._is_draft else so_far)

    def _new_decoder(self, stops: tuple[str, ...]) -> ReplyDecoder:
        prompt = self._prompt
        detokenizer = Detokenizer(self._model.vocabulary, None if prompt.node else prompt.ids)
        parser = ReplyParser(self._format, prompt.end, prompt.tools, self._max_calls)
        return ReplyDecoder(detokenizer, parser, stops, parser.feed(prompt.prefill))

    def _finish_decoding(self) -> None:
        self._decoder.finish(self._generation.ids[self._decode_from :], ended=self._generation.finish_reason == "end")

    def _result(self, sampling: Sampling) -> SampledReply:
        decoder = self._decoder
        return SampledReply(
            generation=self._generation,
            sampling=sampling,
            message=decoder.message(),
            unsent=decoder.parts[self._parts_sent :],
            stop_string=decoder.stop_string,
            trimmed=decoder.stop_string is not None or decoder.parser.surplus_calls > 0,
            malformed_calls=self._malformed_in_draft + decoder.parser.malformed_calls,
        )


def _opening_reasoning(parts: list[Part]) -> list[Part]:
    return list(itertools.takewhile(lambda part: isinstance(part, Reasoning), parts))
