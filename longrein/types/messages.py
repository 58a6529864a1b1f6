"""The one message type that every wire protocol is translated into."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from longrein.types.errors import LongreinError


class Text(msgspec.Struct, frozen=True, tag="text"):
    """The visible text of a message."""

    text: str


class Reasoning(msgspec.Struct, frozen=True, tag="reasoning"):
    """What the model thought before it answered."""

    text: str


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True, tag="tool_call"):
    """A call of a tool, in an assistant message."""

    id: str
    name: str
    arguments: str
    """The arguments as JSON text, exactly as they were written."""
    sampled_id: str | None = None
    """The id that the model wrote, if it writes any. It may repeat, so the harness gets one of ours."""

    def as_chat(self) -> dict[str, Any]:
        """Return the call as chat completions write it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Part = Text | Reasoning | ToolCall
"""One piece of a message's content."""
FunctionTool = dict[str, Any]
"""A tool's definition as chat completions write it, which is what chat templates take."""
Role = Literal["system", "developer", "user", "assistant", "tool"]
_CHAT_KEYS = ("role", "name", "content", "refusal", "reasoning_content", "reasoning")
_CALL_KEYS = ("tool_calls", "tool_call_id", "function_call")


def without_annotations(chat: dict[str, Any]) -> dict[str, Any]:
    """Drop what a dataset's makers noted in a message, such as a country, since the gateway would refuse it."""
    return {key: value for key, value in chat.items() if key in _CHAT_KEYS or key in _CALL_KEYS}


def _refuse_unknown_parts(parts: Sequence[Part]) -> None:
    """Fail on a part that flattening to text, reasoning and calls would drop, such as an image."""
    for part in parts:
        if not isinstance(part, (Text, Reasoning, ToolCall)):
            raise LongreinError(f"A message can hold text, reasoning and tool calls, but no {type(part).__name__}.")


class Message(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True, weakref=True):
    """One message of a conversation, in no particular wire protocol."""

    role: Role
    parts: tuple[Part, ...] = ()
    call_id: str | None = None
    """The call that a tool message answers."""
    name: str | None = None

    @classmethod
    def of_text(cls, role: Role, text: str, *, call_id: str | None = None, name: str | None = None) -> "Message":
        """Make a message that has only text. With an empty text, it has no parts."""
        return cls(role, (Text(text),) if text else (), call_id=call_id, name=name)

    @classmethod
    def assistant(cls, parts: Sequence[Part]) -> "Message":
        """Join pieces into an assistant message, which is the same however it was cut into blocks or chunks."""
        _refuse_unknown_parts(parts)
        pieces = cls("assistant", tuple(parts))
        joined: list[Part] = []
        if pieces.reasoning:
            joined.append(Reasoning(pieces.reasoning))
        if pieces.text:
            joined.append(Text(pieces.text))
        return cls("assistant", (*joined, *pieces.calls))

    @property
    def text(self) -> str:
        """All the message's visible text."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        """All the message's reasoning."""
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        """The message's tool calls, in order."""
        return [part for part in self.parts if isinstance(part, ToolCall)]

    def as_chat(self) -> dict[str, Any]:
        """Return the message as chat completions and chat datasets write it."""
        _refuse_unknown_parts(self.parts)
        chat: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.reasoning:
            chat["reasoning_content"] = self.reasoning
        if self.calls:
            chat["tool_calls"] = [call.as_chat() for call in self.calls]
        if self.call_id is not None:
            chat["tool_call_id"] = self.call_id
        if self.name is not None:
            chat["name"] = self.name
        return chat


class TemplateArgs(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, weakref=True):
    """What a template renders besides the messages. Both are JSON text, because key order reaches the prompt."""

    tools: str = "null"
    template_kwargs: str = "{}"


class Conversation(msgspec.Struct, frozen=True):
    """What one request asks the model to continue."""

    messages: tuple[Message, ...]
    template_args: TemplateArgs = TemplateArgs()
