"""What a request asks of the model and what it gets, in no particular wire protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from longrein.engines.generation import Generation
from longrein.types.messages import Conversation, Message
from longrein.types.turns import FinishReason, Sampling

CallChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Follows:
    """A conversation that leaves its earlier part to the gateway: an earlier call's request and reply."""

    call: str
    dropped: int
    """How many of that request's first messages are not carried over."""
    at: int
    """Where the earlier part goes among this conversation's messages."""


@dataclass(frozen=True)
class CompletionRequest:
    prompt: Conversation | str | list[int]
    """A conversation goes through the chat template. Text and ids do not."""
    sampling: Sampling
    replies: int = 1
    calls: CallChoice = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position."""
    found_tools: Sequence[dict[str, Any]] = ()
    """Tools that a search has shown the model in a message. It may call them, though the template is not given them."""
    follows: Follows | None = None
    side: bool = False
    """Whether one of the episode's side-call rules matches."""


@dataclass(frozen=True)
class CompletionResult:
    reply: Message
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    generation: Generation
    """Empty if a hosted model answered."""
    stop_string: str | None = None
