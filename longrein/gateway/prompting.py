"""From what a request asks to the ids and sampling settings that go to the engine."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from longrein.gateway.limits import check_arguments
from longrein.gateway.requests import CompletionRequest
from longrein.gateway.sessions import PolicySession
from longrein.tokenizer_alignment.aligner import Aligner, NeedsThread
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryNode
from longrein.tokenizer_alignment.lengths import PromptTooLong, check_conversation, check_text
from longrein.tokenizer_alignment.parser import PROMPT_END
from longrein.tokenizer_alignment.prefill import call_opening
from longrein.tokenizer_alignment.prompts import PromptPiece
from longrein.tokenizer_alignment.vocabulary import unescape
from longrein.types.episodes import EpisodeSettings
from longrein.types.errors import RequestError
from longrein.types.messages import Conversation
from longrein.types.turns import Ids, Sampling, as_ids

_NO_IDS = as_ids([])


@dataclass(frozen=True)
class Prompted:
    ids: Ids
    """With the prefill at their end."""
    node: HistoryNode | None = None
    """None for a prompt that is no conversation."""
    end: str = ""
    """The last of the template's text."""
    prefill: str = ""
    """The start of the reply, which we write for the model."""
    prefill_length: int = 0
    tools: list[Any] | None = None
    """Those that the reply may call."""
    pieces: PromptPiece | None = None
    """What the ids before the prefill were joined from."""

    def run(self, shared: int, sampled: Ids) -> Ids:
        """What a turn keeps: the ids after the `shared` ones, and then what it sampled."""
        rendered = len(self.ids) - self.prefill_length
        if self.pieces is None or shared >= rendered:
            return np.concatenate([self.ids[shared:], sampled])
        return self.pieces.share_last_ids(rendered - shared, np.concatenate([self.ids[rendered:], sampled]))


async def build_prompt(model: ChatModel, track: PolicySession, ask: CompletionRequest, context_length: int) -> Prompted:
    """Raises PromptTooLong for a prompt that is far over the context. One that is a little over is built."""
    if isinstance(ask.prompt, Conversation):
        prompted = await _from_conversation(model, track, ask, ask.prompt, context_length)
    elif isinstance(ask.prompt, str):
        await asyncio.to_thread(check_text, model.vocabulary, ask.prompt, context_length)
        prompted = Prompted(await asyncio.to_thread(track.raw_texts.encode, ask.prompt))
    else:
        prompted = Prompted(as_ids([min(max(token, -1), model.vocab_size) for token in ask.prompt]))
    if not len(prompted.ids):
        raise RequestError("The prompt is empty.")
    # One id outside the embedding kills SGLang. Read as unsigned, a negative one is too large.
    if prompted.ids.view("<u4").max() >= model.vocab_size:
        raise RequestError(
            f"The prompt has a token id outside this model's 0 to {model.vocab_size - 1}.", param="prompt"
        )
    if not all(
        key.isdecimal() and len(key) < 10 and int(key) < model.vocab_size for key in ask.sampling.logit_bias or ()
    ):
        raise RequestError(
            f"The keys of logit_bias must be token ids, from 0 to {model.vocab_size - 1}.", param="logit_bias"
        )
    return prompted


def too_long(tokens: int, context_length: int) -> RequestError:
    # Worded as both Anthropic and OpenAI word it, since that is what makes harnesses compact.
    return RequestError(
        f"prompt is too long: {tokens} tokens > {context_length - 1} maximum. "
        f"This model's maximum context length is {context_length} tokens.",
        code="context_length_exceeded",
        param="messages",
    )


def sampling_for(asked: Sampling, settings: EpisodeSettings, room: int | None) -> Sampling:
    """Harnesses ask for tens of thousands of tokens as a matter of course, so the limit is clamped."""
    max_tokens = min(filter(None, (asked.max_tokens, settings.max_tokens, room)), default=None)
    if settings.temperature is None:
        return replace(asked, max_tokens=max_tokens)
    return Sampling(
        max_tokens=max_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p or 1.0,
        top_k=settings.top_k,
        presence_penalty=settings.presence_penalty or 0.0,
        stop=asked.stop,
        json_schema=asked.json_schema,
    )


async def _from_conversation(
    model: ChatModel, track: PolicySession, ask: CompletionRequest, conversation: Conversation, context_length: int
) -> Prompted:
    aligner = track.aligner
    check_conversation(conversation, context_length)
    check_arguments(conversation)
    node = aligner.history.hold(model.settings.applied_to(conversation))
    try:
        prompt = await _align(aligner, node, context_length)
    except (PromptTooLong, RequestError):
        aligner.release(node)
        raise
    variables, end, prefill = aligner.variables(node.template_args), prompt.text[-PROMPT_END:], ""
    tools = None if ask.calls == "none" else variables["tools"] and [*variables["tools"], *ask.found_tools]
    if ask.calls == "required":
        offered = {unescape(tool["function"]["name"]): tool["function"] for tool in tools or ()}
        prefill = call_opening(model, variables, end, offered[ask.forced_tool] if ask.forced_tool else None)
    forced = model.vocabulary.encode(prefill) if prefill else _NO_IDS
    ids = np.concatenate([*(piece.ids for piece in prompt.pieces()), forced])
    return Prompted(ids, node, end, unescape(prefill), len(forced), tools, prompt)


async def _align(aligner: Aligner, node: HistoryNode, context_length: int) -> PromptPiece:
    try:
        try:
            return aligner.prompt(node, quick=True, max_tokens=context_length)
        except NeedsThread:
            return await asyncio.to_thread(aligner.prompt, node, max_tokens=context_length)
    except RecursionError as error:
        raise RequestError("A tool or a tool call is nested too deeply.") from error
