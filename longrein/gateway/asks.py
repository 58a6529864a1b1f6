"""What a request asks of the model, in no particular wire protocol."""

from dataclasses import dataclass
from typing import Literal

from longrein.core.messages import Conversation
from longrein.core.turns import Sampling


@dataclass(frozen=True)
class Ask:
    prompt: Conversation | str | list[int]
    """A conversation goes through the chat template. Text and ids do not."""
    sampling: Sampling
    replies: int = 1
    calls: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position."""
