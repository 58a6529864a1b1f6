"""The `messages` and `system` of Anthropic's Messages, as our messages."""

from collections.abc import Iterator
from typing import Any, Literal

from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.anthropic_tools import AnthropicTools
from longrein.gateway.protocols.content import FAILED, as_blocks, in_place_of, lines
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, from_object, kind_of
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part, Reasoning, Text, ToolCall

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block, which is meant for the server, and changes within a conversation."""
_RUNNING = "[The call is still running.]"
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class _TurnSettings(WireObject):
    effort: str | None = None


class AnthropicMessage(WireObject, omit_defaults=True):
    """One of the `messages`, with its blocks still unread."""

    role: Literal["system", "user", "assistant"]
    content: str | list[JsonObject] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnSettings | None = None


class _ContentBlock(WireObject, kw_only=True):
    type: str
    cache_control: Unused = None


class _TextBlock(_ContentBlock):
    text: str
    citations: Unused = None
    parsed_output: Unused = None


class _AnthropicThinkingBlock(_ContentBlock):
    thinking: str
    signature: Unused = None


class _ToolUseBlock(_ContentBlock):
    refused = ("toolset_name",)
    id: str
    name: str
    input: Any = {}
    caller: Unused = None


class _ToolResultBlock(_ContentBlock):
    refused = ("toolset_name",)
    tool_use_id: str
    content: str | list[JsonObject] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None


class _ToolReference(_ContentBlock):
    tool_name: str


class _SearchResult(_ContentBlock):
    title: str
    source: str
    content: list[JsonObject]
    citations: Unused = None


class _TextSource(WireObject):
    type: Literal["text", "content"]
    data: str = ""
    content: str | list[JsonObject] | None = None
    media_type: Unused = None


class _DocumentBlock(_ContentBlock):
    source: JsonObject
    title: str | None = None
    context: str | None = None
    citations: Unused = None


class _ChangedTool(WireObject):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: JsonObject = {}


class _ToolChange(_ContentBlock):
    tool: _ChangedTool


def system_messages(system: str | list[JsonObject] | None) -> list[Message]:
    """Translate `system` to one message, or to none if it is empty."""
    texts = (_text(block, at) for block, at in _placed(system, "system"))
    text = lines(text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)
    return [Message.of_text("system", text)] if text else []


def read_messages(messages: list[AnthropicMessage], request_tools: AnthropicTools) -> Iterator[Message]:
    """Translate `messages`, and apply their changes of tools along the way."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    for index, message in enumerate(messages):
        blocks = _placed(message.content, f"messages[{index}].content")
        if message.role == "assistant":
            yield _reply(blocks)
            continue
        texts = []
        has_other_job = message.output_config is not None
        near_result = message.role == "user" and any(map(_has_result, messages[max(index - 1, 0) : index + 1]))
        for block, at in blocks:
            kind = kind_of(block)
            if kind == "tool_result":
                yield _result(from_object(block, _ToolResultBlock, at), request_tools, at)
            elif kind in _TOOL_CHANGES:
                _change_tools(from_object(block, _ToolChange, at), request_tools, at)
            else:
                texts.append(_text(block, at, in_result=near_result))
                continue
            has_other_job = True
        cleared = message.clear_at == "next_user_message" and index < last_user
        if not cleared and (any(texts) or not has_other_job):
            yield Message.of_text(message.role, lines(texts))


def _has_result(message: AnthropicMessage) -> bool:
    return isinstance(message.content, list) and any(kind_of(block) == "tool_result" for block in message.content)


def _placed(content: str | list[JsonObject] | None, at: str) -> list[tuple[JsonObject, str]]:
    return [(block, f"{at}[{index}]") for index, block in enumerate(as_blocks(content, "text"))]


def _reply(blocks: list[tuple[JsonObject, str]]) -> Message:
    """Translate an assistant's blocks. Our stream cuts a text only around a call, so blocks in a row get a newline."""
    parts: list[Part] = []
    for block, at in blocks:
        if kind_of(block) == "tool_use":
            call = from_object(block, _ToolUseBlock, at)
            parts.append(ToolCall(call.id, call.name, parsing.serialize(call.input)))
            continue
        is_thought = kind_of(block) == "thinking"
        part = (
            Reasoning(from_object(block, _AnthropicThinkingBlock, at).thinking)
            if is_thought
            else Text(_text(block, at))
        )
        if part.text:
            in_a_row = parts and type(parts[-1]) is type(part)
            parts.append(type(part)("\n" + part.text) if in_a_row else part)
    return Message.assistant(parts)


def _result(result: _ToolResultBlock, request_tools: AnthropicTools, at: str) -> Message:
    texts = []
    if result.is_error or result.status == "failed":
        texts.append(FAILED)
    elif result.status == "running":
        texts.append(_RUNNING)
    for block, place in _placed(result.content, f"{at}.content"):
        if kind_of(block) == "tool_reference":
            texts.append(request_tools.reference_text(from_object(block, _ToolReference, place).tool_name))
        else:
            texts.append(_text(block, place, in_result=True))
    return Message.of_text("tool", lines(texts), call_id=result.tool_use_id)


def _text(block: JsonObject, at: str, *, in_result: bool = False) -> str:
    kind = kind_of(block)
    if kind == "search_result":
        search_result = from_object(block, _SearchResult, at)
        return lines(
            [
                search_result.title,
                search_result.source,
                *_plain_texts(search_result.content, f"{at}.content", in_result=in_result),
            ]
        )
    if kind == "document":
        document = from_object(block, _DocumentBlock, at)
        if kind_of(document.source) not in ("text", "content"):
            return lines([document.title, document.context, in_place_of(kind, at, in_result=in_result)])
        source = from_object(document.source, _TextSource, f"{at}.source")
        inner = _plain_texts(source.content, f"{at}.source.content", in_result=in_result)
        return lines([document.title, document.context, source.data, *inner])
    return _plain_text(block, at, in_result=in_result)


def _plain_texts(content: str | list[JsonObject] | None, at: str, *, in_result: bool) -> list[str]:
    return [_plain_text(block, place, in_result=in_result) for block, place in _placed(content, at)]


def _plain_text(block: JsonObject, at: str, *, in_result: bool) -> str:
    kind = kind_of(block)
    return from_object(block, _TextBlock, at).text if kind == "text" else in_place_of(kind, at, in_result=in_result)


def _change_tools(change: _ToolChange, request_tools: AnthropicTools, at: str) -> None:
    if change.tool.type == "tool_definition" and change.type == "tool_removal":
        raise RequestError(f"`{at}` must name the tool to remove, with a tool_reference.", param=at)
    if change.tool.type == "tool_definition":
        request_tools.define(change.tool.definition, f"{at}.tool.definition")
    elif change.type == "tool_addition":
        request_tools.add(change.tool.name, at)
    else:
        request_tools.remove(change.tool.name, at)
