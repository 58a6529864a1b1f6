"""The `messages` of chat completions, as our messages."""

from typing import Any, Literal
from weakref import WeakValueDictionary

import msgspec
import xxhash

from longrein.gateway.protocols import parsing, tools
from longrein.gateway.protocols.content import MEDIA, in_place_of, lines
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, from_json, from_object, kind_of
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part, Reasoning, Role, Text, ToolCall

_parsed_messages = WeakValueDictionary[bytes, Message]()
"""The messages that open episodes hold, by a hash of their JSON. Each request repeats them, and they are read once."""


class _ChatTextPart(WireObject):
    type: str
    text: str = ""
    refusal: str = ""
    annotations: Unused = None
    cache_control: Unused = None
    prompt_cache_breakpoint: Unused = None


class _ChatFunctionCall(WireObject):
    name: str
    arguments: str | dict[str, Any] | None = None
    parsed_arguments: Unused = None


class _ChatCustomCall(WireObject):
    name: str
    input: str


class _ChatToolCall(WireObject):
    type: str | None = None
    function: _ChatFunctionCall | None = None
    custom: _ChatCustomCall | None = None
    id: str | None = None
    cache_control: Unused = None
    extra_content: Unused = None
    index: Unused = None
    provider_specific_fields: Unused = None


class _ThinkingBlock(WireObject):
    type: Literal["thinking"] = "thinking"
    thinking: str = ""
    cache_control: Unused = None
    signature: Unused = None


class _ChatMessage(WireObject):
    refused = ("audio", "function_call")
    role: Role
    content: str | list[JsonObject] | None = None
    refusal: str | None = None
    tool_calls: list[_ChatToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    # Reasoning, as SGLang, vLLM, Ollama and LiteLLM name it. A client may send it under several of these names.
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    thinking_blocks: list[_ThinkingBlock] | None = None
    # What clients add to a reply that they send back.
    annotations: Unused = None
    cache_control: Unused = None
    parsed: Unused = None
    provider_specific_fields: Unused = None


def read_messages(raw_messages: list[msgspec.Raw]) -> list[Message]:
    """Translate the messages of a request. Only those that no open episode holds are parsed."""
    keys = list(map(xxhash.xxh3_128_digest, raw_messages))
    messages: list[Any] = list(map(_parsed_messages.get, keys))
    for index, message in enumerate(messages):
        if message is None:
            at = f"messages[{index}]"
            wire = from_json(bytes(raw_messages[index]), _ChatMessage, at)
            after_result = wire.role == "user" and index > 0 and messages[index - 1].role == "tool"
            messages[index] = _message(wire, at, in_result=after_result or wire.role == "tool")
            if not (after_result and _has_media(wire)):  # Anywhere else, the same JSON is refused.
                _parsed_messages[keys[index]] = messages[index]
    return messages


def _has_media(wire: _ChatMessage) -> bool:
    return isinstance(wire.content, list) and any(kind_of(part) in MEDIA for part in wire.content)


def _message(wire: _ChatMessage, at: str, *, in_result: bool) -> Message:
    blocks = wire.thinking_blocks or ()
    reasoning = wire.reasoning_content or wire.reasoning or wire.thinking or lines(block.thinking for block in blocks)
    if wire.role != "assistant" and (reasoning or wire.tool_calls):
        raise RequestError(f"`{at}` has reasoning or tool calls, which only the assistant's can have.", param=at)
    parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
    if text := lines([_text(wire, at, in_result=in_result), wire.refusal]):
        parts.append(Text(text))
    parts += [_call(call, f"{at}.tool_calls[{index}]") for index, call in enumerate(wire.tool_calls or ())]
    return Message(wire.role, tuple(parts), wire.tool_call_id, wire.name)


def _text(wire: _ChatMessage, at: str, *, in_result: bool) -> str:
    if isinstance(wire.content, str):
        return wire.content
    texts = []
    for index, fields in enumerate(wire.content or ()):
        kind = kind_of(fields)
        place = f"{at}.content[{index}]"
        if kind in ("text", "refusal"):
            part = from_object(fields, _ChatTextPart, place)
            texts += [part.text, part.refusal]
        else:
            texts.append(in_place_of(kind, place, in_result=in_result))
    return lines(texts)


def _call(call: _ChatToolCall, at: str) -> ToolCall:
    if call.custom is not None:
        return ToolCall(call.id or "", call.custom.name, tools.custom_arguments(call.custom.input))
    if call.function is None:
        raise RequestError(f"`{at}` needs a `function` or a `custom`.", param=at)
    arguments = call.function.arguments
    serialized = arguments if isinstance(arguments, str) else parsing.serialize(arguments or {})
    return ToolCall(call.id or "", call.function.name, serialized)
