"""The input items of OpenAI's Responses, as our messages."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from longrein.gateway.limits import RepeatedText
from longrein.gateway.protocols import parsing, tools
from longrein.gateway.protocols.content import FAILED, as_blocks, in_place_of, lines
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, cannot_honor, from_object, kind_of
from longrein.gateway.protocols.responses_tools import (
    TOOL_SEARCH,
    LocalShellArguments,
    OfferedTool,
    PatchArguments,
    ShellArguments,
    flat_name,
    read_tools,
)
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part, Reasoning, Text, ToolCall

LASTING_ITEM_TYPES = ("tool_search_output", "additional_tools", "configuration_update")
"""The items that change the tools or the settings of every later response."""
_TEXT_PARTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal")


class TextFormat(WireObject):
    """The form that a reply's text must have."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    description: Unused = None
    name: Unused = None
    strict: Unused = None


class TextSettings(WireObject):
    """The `text` field of a request."""

    format: TextFormat | None = None
    verbosity: Unused = None


class ReasoningSettings(WireObject):
    """The `reasoning` field of a request."""

    refused = ("experimental",)
    effort: str | None = None
    context: Literal["auto", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    generate_summary: Unused = None
    summary: Unused = None


class _ResponsesTextPart(WireObject):
    type: str
    text: str = ""
    refusal: str = ""
    annotations: Unused = None
    logprobs: Unused = None
    parsed: Unused = None
    prompt_cache_breakpoint: Unused = None


class _InputItem(WireObject, kw_only=True):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    caller: Unused = None
    created_by: Unused = None
    internal_chat_message_metadata_passthrough: Unused = None
    """Codex sends this one."""


class _MessageItem(_InputItem):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[JsonObject] | None = None
    phase: Unused = None


class _AgentMessage(_InputItem):
    """What another of Codex's agents says to this one."""

    author: str
    content: list[JsonObject]
    recipient: Unused = None


class _EncryptedPart(WireObject):
    type: str
    encrypted_content: str
    """Codex passes on here what a model wrote for another. Only OpenAI's server would have encrypted that."""


class _ReasoningItem(_InputItem):
    content: list[JsonObject] | None = None
    summary: list[JsonObject] | None = None
    encrypted_content: str | None = None


class _CallItem(_InputItem):
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = "{}"
    input: str = ""
    execution: Unused = None
    may_go_on: Unused = msgspec.field(default=None, name="async")
    parsed_arguments: Unused = None


class _ExecAction(LocalShellArguments):
    type: Literal["exec"] = "exec"
    env: dict[str, str] | None = None  # type: ignore[assignment]


class _LocalShellCall(_InputItem):
    call_id: str
    action: _ExecAction


class _ShellCall(_InputItem):
    call_id: str
    action: ShellArguments
    environment: Unused = None


class _PatchOperation(WireObject):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None


class _PatchCall(_InputItem):
    call_id: str
    operation: _PatchOperation


class _CallOutputItem(_InputItem):
    call_id: str | None = None
    output: str | list[JsonObject] | None = None
    name: Unused = None
    namespace: Unused = None


class _CommandOutcome(WireObject):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class _CommandOutput(WireObject):
    outcome: _CommandOutcome
    stdout: str = ""
    stderr: str = ""
    created_by: Unused = None

    def text(self) -> str:
        ending = "[The time ran out.]" if self.outcome.type == "timeout" else f"[Exit code {self.outcome.exit_code}]"
        return lines([self.stdout, self.stderr and f"[stderr]\n{self.stderr}", ending])


class _ShellOutput(_InputItem):
    call_id: str
    output: list[_CommandOutput]
    max_output_length: Unused = None


class _ToolsItem(_InputItem):
    tools: list[JsonObject]
    call_id: str | None = None
    role: Literal["developer"] = "developer"
    execution: Unused = None


class _ConfigurationUpdate(_InputItem):
    refused = ("tools",)
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None


@dataclass(kw_only=True)
class LastingChanges:
    """What the lasting items of a conversation have changed."""

    added: list[OfferedTool] = field(default_factory=list)
    found: list[OfferedTool] = field(default_factory=list)
    """Tools that the model has seen in the result of a search."""
    effort: str | None = None
    format: TextFormat | None = None
    repeats: RepeatedText = field(default_factory=RepeatedText)


def read_items(items: list[JsonObject], changes: LastingChanges, at: str = "input") -> Iterator[Message]:
    """Translate input items, and update `changes` along the way. One turn of the model is several items in a row."""
    turn: list[Part] = []
    after_result = False
    for index, item in enumerate(items):
        piece = _read_item(item, changes, f"{at}[{index}]", after_result=after_result)
        if piece is None:
            continue
        after_result = isinstance(piece, Message) and piece.role == "tool"
        if turn and not _continues_turn(turn[-1], piece):
            yield Message.assistant(turn)
            turn = []
        if isinstance(piece, Message):
            yield piece
        elif isinstance(piece, Reasoning) and turn:
            turn.append(Reasoning("\n" + piece.text))
        else:
            turn.append(piece)
    if turn:
        yield Message.assistant(turn)


def _continues_turn(previous: Part, piece: Message | Part) -> bool:
    """Check whether an item belongs to the same turn of the model as the one before it."""
    if isinstance(piece, Reasoning):
        return isinstance(previous, Reasoning)
    if isinstance(piece, Text):
        return not isinstance(previous, Text)
    return isinstance(piece, ToolCall)


def _read_item(item: JsonObject, changes: LastingChanges, at: str, *, after_result: bool) -> Message | Part | None:
    kind = kind_of(item, "message" if "role" in item else "item_reference")
    match kind:
        case "message":
            message = from_object(item, _MessageItem, at)
            text = _text(message.content, f"{at}.content", in_result=after_result and message.role == "user")
            return Text(text) if message.role == "assistant" else Message.of_text(message.role, text)
        case "agent_message":
            return _from_agent(from_object(item, _AgentMessage, at), f"{at}.content")
        case "reasoning":
            return _reasoning(from_object(item, _ReasoningItem, at), at)
        case "function_call" | "custom_tool_call" | "tool_search_call":
            return _call(from_object(item, _CallItem, at))
        case "local_shell_call" | "shell_call" | "apply_patch_call":
            return _built_in_call(kind, item, at)
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" | "apply_patch_call_output":
            return _result(from_object(item, _CallOutputItem, at), at)
        case "shell_call_output":
            ran = from_object(item, _ShellOutput, at)
            return Message.of_text("tool", lines(command.text() for command in ran.output), call_id=ran.call_id)
        case "tool_search_output":
            searched = from_object(item, _ToolsItem, at)
            found_tools = list(read_tools(searched.tools, f"{at}.tools", changes.repeats))
            changes.found += found_tools
            return Message.of_text(
                "tool", lines(parsing.serialize(tool.function) for tool in found_tools), call_id=searched.call_id or ""
            )
        case "additional_tools":
            changes.added += read_tools(from_object(item, _ToolsItem, at).tools, f"{at}.tools", changes.repeats)
        case "configuration_update":
            update = from_object(item, _ConfigurationUpdate, at)
            changes.effort = (update.reasoning.effort if update.reasoning else None) or changes.effort
            changes.format = (update.text.format if update.text else None) or changes.format
        case "item_reference":
            fix = "Send whole items, as clients do with `store: false`, or use previous_response_id."
            raise cannot_honor("An item that is only a reference", at, fix)
        case _:
            raise RequestError(f"An item of type {kind!r:.80}, at `{at}`, cannot be shown to this model.", param=at)
    return None


def _from_agent(message: _AgentMessage, at: str) -> Message:
    parts = [
        {"type": "input_text", "text": from_object(part, _EncryptedPart, f"{at}[{index}]").encrypted_content}
        if kind_of(part) == "encrypted_content"
        else part
        for index, part in enumerate(message.content)
    ]
    return Message.of_text("user", _text(parts, at), name=message.author)


def _reasoning(item: _ReasoningItem, at: str) -> Reasoning | None:
    content = _text(item.content, f"{at}.content")
    summary = _text(item.summary, f"{at}.summary")
    if item.encrypted_content and not (content or summary):
        raise cannot_honor("Reasoning that another server has encrypted", at)
    return Reasoning(content or summary) if content or summary else None


def _call(call: _CallItem) -> ToolCall:
    name = TOOL_SEARCH if call.type == "tool_search_call" else flat_name(call.namespace, call.name)
    if call.type == "custom_tool_call":
        return ToolCall(call.call_id or "", name, tools.custom_arguments(call.input))
    arguments = call.arguments if isinstance(call.arguments, str) else parsing.serialize(call.arguments)
    return ToolCall(call.call_id or "", name, arguments)


def _built_in_call(kind: str, item: JsonObject, at: str) -> ToolCall:
    """Translate the call of a built-in tool, with the arguments that the model would have written for it."""
    call: _LocalShellCall | _ShellCall | _PatchCall
    arguments: WireObject
    if kind == "local_shell_call":
        call = from_object(item, _LocalShellCall, at)
        arguments = msgspec.structs.replace(call.action, env=call.action.env or None)
    elif kind == "shell_call":
        call = from_object(item, _ShellCall, at)
        arguments = call.action
    else:
        call = from_object(item, _PatchCall, at)
        arguments = PatchArguments(call.operation.type, call.operation.path, call.operation.diff)
    fields = {name: value for name, value in msgspec.structs.asdict(arguments).items() if value is not None}
    fields.pop("type", None)
    return ToolCall(call.call_id, kind.removesuffix("_call"), parsing.serialize(fields))


def _result(result: _CallOutputItem, at: str) -> Message:
    text = _text(result.output, f"{at}.output", in_result=True)
    if result.status == "failed":
        text = lines([FAILED, text])
    elif result.type == "apply_patch_call_output":
        text = text or "[The patch was applied.]"
    # OpenAI's types give the id of a local shell's call as its output's own `id`.
    call_id = result.call_id or (result.id if result.type == "local_shell_call_output" else None)
    return Message.of_text("tool", text, call_id=call_id or "")


def _text(content: str | list[JsonObject] | None, at: str, *, in_result: bool = False) -> str:
    texts = []
    for index, fields in enumerate(as_blocks(content, "input_text")):
        kind = kind_of(fields)
        place = f"{at}[{index}]"
        if kind in _TEXT_PARTS:
            part = from_object(fields, _ResponsesTextPart, place)
            texts += [part.text, part.refusal]
        else:
            texts.append(in_place_of(kind, place, in_result=in_result))
    return lines(texts)
