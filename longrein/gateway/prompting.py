"""From a request to the ids and sampling settings that go to the engine."""

import asyncio
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from longrein.gateway.limits import check_arguments
from longrein.gateway.requests import CompletionRequest
from longrein.tokenizer_alignment.aligner import Aligner, NeedsThread
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryNode
from longrein.tokenizer_alignment.lengths import PromptTooLong, check_conversation, check_text
from longrein.tokenizer_alignment.parser import PROMPT_END
from longrein.tokenizer_alignment.prefill import call_opening
from longrein.tokenizer_alignment.prompts import PromptPiece
from longrein.tokenizer_alignment.raw_text import RawTextHistory
from longrein.tokenizer_alignment.vocabulary import unescape
from longrein.types.episodes import EpisodeSettings
from longrein.types.errors import RequestError
from longrein.types.messages import Conversation, FunctionTool
from longrein.types.turns import Ids, Sampling, as_ids


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """What the model gets for one request, and what is needed to read its reply."""

    ids: Ids
    """The ids, with the prefill at their end. A hosted model's prompt has none."""
    node: HistoryNode | None = None
    """The request's place in the episode's history, or None if it is no conversation."""
    room: int | None = None
    """How many tokens the context has left for a reply, if that is known."""
    end: str = ""
    """The last of the template's text."""
    prefill: str = ""
    """The start of the reply, which we write for the model when the request demands a tool call."""
    prefill_length: int = 0
    tools: list[FunctionTool] | None = None
    """The tools that the reply may call."""
    last_piece: PromptPiece | None = None
    """The chain of pieces that the ids before the prefill were joined from."""

    def new_ids(self, shared: int, sampled: Ids) -> Ids:
        """Return the ids that a turn keeps: those after the `shared` ones, and then what it sampled."""
        rendered = len(self.ids) - self.prefill_length
        if self.last_piece is None or shared >= rendered:
            return np.concatenate([self.ids[shared:], sampled])
        return self.last_piece.share_last_ids(rendered - shared, np.concatenate([self.ids[rendered:], sampled]))


async def build_prompt(
    model: ChatModel, aligner: Aligner, raw_texts: RawTextHistory, request: CompletionRequest, max_tokens: int
) -> Prompt:
    """Turn a request into ids.

    Raises:
        PromptTooLong: If the prompt is far over `max_tokens`. One that is a little over is built.
    """
    if isinstance(request.prompt, Conversation):
        prompt = await _from_conversation(model, aligner, request, request.prompt, max_tokens)
    elif isinstance(request.prompt, str):
        await asyncio.to_thread(check_text, model.vocabulary, request.prompt, max_tokens)
        prompt = Prompt(ids=await asyncio.to_thread(raw_texts.encode, request.prompt))
    else:  # Clamped to fit 32 bits. An id outside the vocabulary stays outside it.
        prompt = Prompt(ids=as_ids([min(max(token, -1), model.vocab_size) for token in request.prompt]))
    _check_token_ids(prompt.ids, request.sampling, model.vocab_size)
    return prompt


def too_long(tokens: int, context_length: int) -> RequestError:
    """Word the refusal of a long prompt as both Anthropic and OpenAI do, since that is what makes harnesses compact."""
    return RequestError(
        f"prompt is too long: {tokens} tokens > {context_length - 1} maximum. "
        f"This model's maximum context length is {context_length} tokens.",
        code="context_length_exceeded",
        param="messages",
    )


def sampling_for(requested: Sampling, settings: EpisodeSettings, room: int | None) -> Sampling:
    """Lay an episode's sampling settings over a request's.

    Harnesses ask for tens of thousands of tokens as a matter of course, so that limit is clamped and not refused.
    """
    max_tokens = min(filter(None, (requested.max_tokens, settings.max_tokens, room)), default=None)
    if settings.temperature is None:
        return replace(requested, max_tokens=max_tokens)
    return Sampling(
        max_tokens=max_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p or 1.0,
        top_k=settings.top_k,
        presence_penalty=settings.presence_penalty or 0.0,
        stop=requested.stop,
        json_schema=requested.json_schema,
    )


def _check_token_ids(ids: Ids, sampling: Sampling, vocab_size: int) -> None:
    """Refuse any id outside the embedding, since one of those kills SGLang."""
    if len(ids) == 0:
        raise RequestError("The prompt is empty.")
    if ids.view("<u4").max() >= vocab_size:  # Read as unsigned, a negative id is too large.
        raise RequestError(f"The prompt has a token id outside this model's 0 to {vocab_size - 1}.", param="prompt")
    for key in sampling.logit_bias or ():
        if not (key.isdecimal() and len(key) < 10 and int(key) < vocab_size):
            message = f"The keys of logit_bias must be token ids, from 0 to {vocab_size - 1}."
            raise RequestError(message, param="logit_bias")


async def _from_conversation(
    model: ChatModel, aligner: Aligner, request: CompletionRequest, conversation: Conversation, max_tokens: int
) -> Prompt:
    check_conversation(conversation, max_tokens)
    check_arguments(conversation)
    node = aligner.history.hold(model.settings.applied_to(conversation))
    try:
        last_piece = await _align(aligner, node, max_tokens)
    except (PromptTooLong, RequestError):
        aligner.release(node)
        raise
    variables = aligner.variables(node.template_args)
    end = last_piece.text[-PROMPT_END:]
    tools = None
    if variables["tools"] and request.tool_choice != "none":
        tools = [*variables["tools"], *request.found_tools]
    prefill = ""
    prefill_ids = as_ids([])
    if request.tool_choice == "required":
        functions = {unescape(tool["function"]["name"]): tool["function"] for tool in tools or ()}
        forced_function = functions[request.forced_tool] if request.forced_tool else None
        prefill = call_opening(model, variables, end, forced_function)
        prefill_ids = model.vocabulary.encode(prefill)
    return Prompt(
        ids=np.concatenate([*(piece.ids for piece in last_piece.pieces()), prefill_ids]),
        node=node,
        end=end,
        prefill=unescape(prefill),
        prefill_length=len(prefill_ids),
        tools=tools,
        last_piece=last_piece,
    )


async def _align(aligner: Aligner, node: HistoryNode, max_tokens: int) -> PromptPiece:
    """Build a prompt on the event loop if little of it is new, and otherwise in a thread."""
    try:
        try:
            return aligner.prompt(node, quick=True, max_tokens=max_tokens)
        except NeedsThread:
            return await asyncio.to_thread(aligner.prompt, node, max_tokens=max_tokens)
    except RecursionError as error:
        raise RequestError("A tool or a tool call is nested too deeply.") from error
