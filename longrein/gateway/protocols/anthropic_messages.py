"""The `messages` and `system` of Anthropic's Messages, as our messages."""

from collections.abc import Iterator
from typing import Any, Literal

from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.anthropic_tools import Toolbox
from longrein.gateway.protocols.content import FAILED, as_blocks, in_place_of, lines
from longrein.gateway.protocols.fields import Object, Shape, Unused, from_object, kind_of
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part, Reasoning, Text, ToolCall

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block, which is meant for the server, and changes within a conversation."""
_RUNNING = "[The call is still running.]"
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class _TurnSettings(Shape):
    effort: str | None = None


class WireMessage(Shape, omit_defaults=True):
    role: Literal["system", "user", "assistant"]
    content: str | list[Object] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnSettings | None = None


class _Block(Shape, kw_only=True):
    type: str
    cache_control: Unused = None


class _Text(_Block):
    text: str
    citations: Unused = None
    parsed_output: Unused = None


class _Thinking(_Block):
    thinking: str
    signature: Unused = None


class _ToolUse(_Block):
    refused = ("toolset_name",)
    id: str
    name: str
    input: Any = {}
    caller: Unused = None


class _ToolResult(_Block):
    refused = ("toolset_name",)
    tool_use_id: str
    content: str | list[Object] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None


class _ToolReference(_Block):
    tool_name: str


class _SearchResult(_Block):
    title: str
    source: str
    content: list[Object]
    citations: Unused = None


class _TextSource(Shape):
    type: Literal["text", "content"]
    data: str = ""
    content: str | list[Object] | None = None
    media_type: Unused = None


class _Document(_Block):
    source: Object
    title: str | None = None
    context: str | None = None
    citations: Unused = None


class _ChangedTool(Shape):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Object = {}


class _ToolChange(_Block):
    tool: _ChangedTool


def system_messages(system: str | list[Object] | None) -> list[Message]:
    texts = (_text(block, at) for block, at in _placed(system, "system"))
    text = lines(text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)
    return [parsing.said("system", text)] if text else []


def read_messages(messages: list[WireMessage], toolbox: Toolbox) -> Iterator[Message]:
    """Applies the messages' changes of tools to the toolbox as it goes."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    for index, message in enumerate(messages):
        blocks = _placed(message.content, f"messages[{index}].content")
        if message.role == "assistant":
            yield _reply(blocks)
            continue
        texts, has_other_job = [], message.output_config is not None
        near_result = message.role == "user" and any(map(_has_result, messages[max(index - 1, 0) : index + 1]))
        for block, at in blocks:
            kind = kind_of(block)
            if kind == "tool_result":
                yield _result(from_object(block, _ToolResult, at), toolbox, at)
            elif kind in _TOOL_CHANGES:
                _change_tools(from_object(block, _ToolChange, at), toolbox, at)
            else:
                texts.append(_text(block, at, in_result=near_result))
                continue
            has_other_job = True
        cleared = message.clear_at == "next_user_message" and index < last_user
        if not cleared and (any(texts) or not has_other_job):
            yield parsing.said(message.role, lines(texts))


def _has_result(message: WireMessage) -> bool:
    return isinstance(message.content, list) and any(kind_of(block) == "tool_result" for block in message.content)


def _placed(content: str | list[Object] | None, at: str) -> list[tuple[Object, str]]:
    return [(block, f"{at}[{index}]") for index, block in enumerate(as_blocks(content, "text"))]


def _reply(blocks: list[tuple[Object, str]]) -> Message:
    """A stream of ours cuts a text into two blocks only around a call, so only blocks in a row get a newline."""
    parts: list[Part] = []
    for block, at in blocks:
        if kind_of(block) == "tool_use":
            call = from_object(block, _ToolUse, at)
            parts.append(ToolCall(call.id, call.name, parsing.spelled(call.input)))
            continue
        is_thought = kind_of(block) == "thinking"
        part = Reasoning(from_object(block, _Thinking, at).thinking) if is_thought else Text(_text(block, at))
        if part.text:
            in_a_row = parts and type(parts[-1]) is type(part)
            parts.append(type(part)("\n" + part.text) if in_a_row else part)
    return Message.assistant(parts)


def _result(result: _ToolResult, toolbox: Toolbox, at: str) -> Message:
    texts = []
    if result.is_error or result.status == "failed":
        texts.append(FAILED)
    elif result.status == "running":
        texts.append(_RUNNING)
    for block, place in _placed(result.content, f"{at}.content"):
        if kind_of(block) == "tool_reference":
            texts.append(toolbox.spelled(from_object(block, _ToolReference, place).tool_name))
        else:
            texts.append(_text(block, place, in_result=True))
    return parsing.said("tool", lines(texts), result.tool_use_id)


def _text(block: Object, at: str, *, in_result: bool = False) -> str:
    kind = kind_of(block)
    if kind == "search_result":
        found = from_object(block, _SearchResult, at)
        return lines([found.title, found.source, *_plain_texts(found.content, f"{at}.content", in_result)])
    if kind == "document":
        document = from_object(block, _Document, at)
        if kind_of(document.source) not in ("text", "content"):
            return lines([document.title, document.context, in_place_of(kind, at, in_result=in_result)])
        source = from_object(document.source, _TextSource, f"{at}.source")
        inner = _plain_texts(source.content, f"{at}.source.content", in_result)
        return lines([document.title, document.context, source.data, *inner])
    return _plain_text(block, at, in_result)


def _plain_texts(content: str | list[Object] | None, at: str, in_result: bool) -> list[str]:
    return [_plain_text(block, place, in_result) for block, place in _placed(content, at)]


def _plain_text(block: Object, at: str, in_result: bool) -> str:
    kind = kind_of(block)
    return from_object(block, _Text, at).text if kind == "text" else in_place_of(kind, at, in_result=in_result)


def _change_tools(change: _ToolChange, toolbox: Toolbox, at: str) -> None:
    if change.tool.type == "tool_definition" and change.type == "tool_removal":
        raise RequestError(f"`{at}` must name the tool to remove, with a tool_reference.", param=at)
    if change.tool.type == "tool_definition":
        toolbox.define(change.tool.definition, f"{at}.tool.definition")
    elif change.type == "tool_addition":
        toolbox.add(change.tool.name, at)
    else:
        toolbox.remove(change.tool.name, at)
