"""What a request asks of the model and what it gets, in no particular wire protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from longrein.engines.generation import Generation
from longrein.types.messages import Conversation, FunctionTool, Message
from longrein.types.turns import FinishReason, Sampling

ToolChoice = Literal["auto", "none", "required"]
RequestPrompt = Conversation | str | list[int]
"""A conversation goes through the chat template. Text and ids do not."""


@dataclass(frozen=True, kw_only=True)
class PreviousCall:
    """An earlier call whose request and reply a conversation leaves out, for the gateway to put back."""

    call_id: str
    dropped: int
    """How many of that request's first messages are not carried over."""
    insert_at: int
    """Where the earlier part goes among this conversation's messages."""


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """One request to the model. Every wire protocol is translated to this."""

    prompt: RequestPrompt
    sampling: Sampling
    replies: int = 1
    tool_choice: ToolChoice = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position."""
    found_tools: Sequence[FunctionTool] = ()
    """Tools that a search has shown the model in a message. It may call them, though the template is not given them."""
    previous_call: PreviousCall | None = None
    side: bool = False
    """Whether one of the episode's side-call rules matches."""


@dataclass(frozen=True, kw_only=True)
class CompletionResult:
    """One reply to a request, which a wire protocol translates for the harness."""

    reply: Message
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    generation: Generation
    """The sampled tokens. A hosted model gives none."""
    stop_string: str | None = None
    """The stop string that has ended the reply's text, if one has."""
