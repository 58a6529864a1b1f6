"""Anthropic's Messages: the request's settings, and threads."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from longrein.gateway.conversation_state import Kept
from longrein.gateway.protocols import anthropic_writer, parsing
from longrein.gateway.protocols.anthropic_messages import WireMessage, read_messages, system_messages
from longrein.gateway.protocols.anthropic_tools import Toolbox
from longrein.gateway.protocols.anthropic_writer import THREAD_NOT_FOUND, MessagesWriter
from longrein.gateway.protocols.fields import Object, Shape, Unused, cannot_honour, from_json, from_object, kind_of
from longrein.gateway.protocols.protocol import Head, Recall
from longrein.gateway.request_body import MAX_MESSAGES, decode_all, json_text
from longrein.gateway.requests import CallChoice, CompletionRequest
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Reasoning

error_body = anthropic_writer.error_body
_CHOICES: dict[str, CallChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Choice(Shape):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    """Some of Claude's models take `between_tools` in place of `disabled`."""
    budget_tokens: int | None = None
    block_binding: Unused = None
    display: Unused = None


class _Format(Shape):
    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class _Output(Shape):
    effort: str | None = None
    format: _Format | None = None
    task_budget: Unused = None


class _KeptTurns(Shape):
    type: Literal["all", "thinking_turns"]
    value: parsing.Count = 1


class _ClearThinking(Shape):
    type: str
    keep: Literal["all"] | _KeptTurns = msgspec.field(default_factory=lambda: _KeptTurns("thinking_turns"))


class _ContextManagement(Shape):
    edits: Annotated[list[Object], Meta(max_length=8)] | None = None


class _Resumption(Shape):
    refused = ("token",)
    type: Unused = None


class _Thread(Shape):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Body(Shape, kw_only=True):
    refused = ("compaction", "container", "mcp_servers")
    messages: Annotated[list[WireMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Object] | None = None
    tools: list[Object] | None = None
    tool_choice: _Choice | None = None
    thread: _Thread | None = None
    max_tokens: parsing.Count | None = None
    temperature: parsing.Temperature | None = None
    top_p: parsing.TopP | None = None
    top_k: parsing.TopK | None = None
    stop_sequences: parsing.Stops | None = None
    stream: bool | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None
    resumption: _Resumption | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    model: Any = None
    anthropic_beta: Unused = None
    billing_policy: Unused = None
    cache_control: Unused = None
    diagnostics: Unused = None
    fallback_credit_token: Unused = None
    fallbacks: Unused = None
    inference_geo: Unused = None
    metadata: Unused = None
    safeguards: Unused = None
    server_timeout_minutes: Unused = None
    service_tier: Unused = None
    speed: Unused = None


class _Exchange(msgspec.Struct, omit_defaults=True):
    """What one request adds to a thread. Only the first has a system prompt and tools."""

    messages: list[WireMessage]
    system: str | list[Object] | None = None
    tools: list[Object] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class _Link:
    """A thread up to one request or reply. Two requests may continue the same reply."""

    earlier: "_Link | None"
    exchange: bytes
    """As JSON, which takes a fraction of the memory."""

    def exchanges(self) -> list[_Exchange]:
        spellings = []
        link: _Link | None = self
        while link is not None:
            spellings.append(link.exchange)
            link = link.earlier
        return decode_all(reversed(spellings), _Exchange)


@dataclass(frozen=True)
class _Request:
    body: _Body
    """With the whole conversation, if it continues a thread."""
    thread: _Link | None = None

    @property
    def model(self) -> Any:
        return self.body.model

    @property
    def stream(self) -> bool | None:
        return self.body.stream

    def ask(self) -> CompletionRequest:
        body = self.body
        if body.messages[-1].role == "assistant" and body.max_tokens:
            raise RequestError("This model cannot continue a reply. End `messages` with the user's.", param="messages")
        toolbox = Toolbox(body.tools or [])
        messages = [*system_messages(body.system), *read_messages(body.messages, toolbox)]
        choice = body.tool_choice or _Choice("auto")
        wanted = (body.output_config and body.output_config.format) or body.output_format
        schema = json_text(wanted.schema) if wanted else None
        return parsing.conversation_ask(
            _edited(messages, body.context_management),
            list(toolbox.shown.values()),
            self._reasoning_settings() | (body.chat_template_kwargs or {}),
            parsing.sampling(
                body.max_tokens, body.temperature, body.top_p, body.top_k, body.stop_sequences, json_schema=schema
            ),
            calls=_CHOICES[choice.type],
            forced_tool=(choice.name or "") if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            found_tools=list(toolbox.deferred.values()),
        )

    def writer(self, head: Head) -> MessagesWriter:
        return MessagesWriter(head, functools.partial(_keep_thread, head.kept, self.thread) if self.thread else None)

    def _reasoning_settings(self) -> dict[str, Any]:
        thinking = self.body.thinking or _Thinking("adaptive")
        configs = [self.body.output_config, *(message.output_config for message in self.body.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        off = thinking.type in ("disabled", "between_tools")
        return parsing.reasoning_settings(effort, on=bool(self.body.thinking), off=off, budget=thinking.budget_tokens)


def read(body: bytes, address: Mapping[str, str], recall: Recall) -> _Request:
    request = from_json(body, _Body)
    if request.thread is None:
        return _Request(request)
    exchange = json_text(msgspec.to_builtins(_Exchange(request.messages, request.system, request.tools))).encode()
    if request.thread.type == "create":
        return _Request(request, _Link(None, exchange))
    if request.system or request.tools:
        raise RequestError("A thread keeps the `system` and `tools` that it was created with. Leave them out.")
    if not isinstance(earlier := recall(request.thread.previous_message_id), _Link):
        raise RequestError(
            "previous_message_id names no reply of a thread that this episode holds. Create the thread again, with "
            "the whole conversation.",
            status=404,
            code=THREAD_NOT_FOUND,
        )
    thread = _Link(earlier, exchange)
    exchanges = thread.exchanges()
    messages = [message for exchange in exchanges for message in exchange.messages]
    return _Request(replace(request, messages=messages, system=exchanges[0].system, tools=exchanges[0].tools), thread)


def token_count(tokens: int) -> dict[str, Any]:
    return {"input_tokens": tokens}


def _keep_thread(kept: Kept, request: _Link, reply_id: str, blocks: list[Object]) -> None:
    """A thread that there is no room for is not found later, and the client then sends all of it."""
    reply = _Link(request, msgspec.json.encode(_Exchange([WireMessage("assistant", blocks)])))
    if kept.has_room(size := len(request.exchange) + len(reply.exchange)):
        kept.put(reply_id, reply, size)


def _edited(messages: list[Message], management: _ContextManagement | None) -> list[Message]:
    for index, edit in enumerate((management and management.edits) or ()):
        at = f"context_management.edits[{index}]"
        if kind_of(edit) != "clear_thinking_20251015":
            raise cannot_honour(f"An edit of type {kind_of(edit)!r:.80}", at, "Have the client shorten the history.")
        keep = from_object(edit, _ClearThinking, at).keep
        if isinstance(keep, _KeptTurns) and keep.type == "thinking_turns":
            messages = _with_recent_reasoning(messages, keep.value)
    return messages


def _with_recent_reasoning(messages: list[Message], turns: int) -> list[Message]:
    """A turn is all that the assistant does between two messages of the user, its calls and their results included."""
    edited = []
    has_reasoned = False
    for message in reversed(messages):
        if message.role == "user" and has_reasoned:
            turns -= 1
            has_reasoned = False
        has_reasoned = has_reasoned or bool(message.reasoning)
        if turns <= 0:
            message = replace(message, parts=tuple(part for part in message.parts if not isinstance(part, Reasoning)))
        edited.append(message)
    return edited[::-1]
