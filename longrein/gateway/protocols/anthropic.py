"""Anthropic's Messages: the request's settings, and threads."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from longrein.gateway.conversation_state import ConversationState
from longrein.gateway.protocols import anthropic_writer, parsing
from longrein.gateway.protocols.anthropic_messages import AnthropicMessage, read_messages, system_messages
from longrein.gateway.protocols.anthropic_tools import AnthropicTools
from longrein.gateway.protocols.anthropic_writer import THREAD_NOT_FOUND, MessagesWriter
from longrein.gateway.protocols.fields import (
    JsonObject,
    Unused,
    WireObject,
    cannot_honor,
    from_json,
    from_object,
    kind_of,
)
from longrein.gateway.protocols.protocol import Recall, ReplyContext
from longrein.gateway.request_body import MAX_MESSAGES, decode_all, json_text
from longrein.gateway.requests import CompletionRequest, ToolChoice
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Reasoning

error_body = anthropic_writer.error_body
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _AnthropicToolChoice(WireObject):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _AnthropicThinking(WireObject):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    """Some of Claude's models take `between_tools` in place of `disabled`."""
    budget_tokens: int | None = None
    block_binding: Unused = None
    display: Unused = None


class _AnthropicFormat(WireObject):
    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class _OutputConfig(WireObject):
    effort: str | None = None
    format: _AnthropicFormat | None = None
    task_budget: Unused = None


class _KeptTurns(WireObject):
    type: Literal["all", "thinking_turns"]
    value: parsing.PositiveCount = 1


class _ClearThinking(WireObject):
    type: str
    keep: Literal["all"] | _KeptTurns = msgspec.field(default_factory=lambda: _KeptTurns("thinking_turns"))


class _ContextManagement(WireObject):
    edits: Annotated[list[JsonObject], Meta(max_length=8)] | None = None


class _Resumption(WireObject):
    refused = ("token",)
    type: Unused = None


class _Thread(WireObject):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _AnthropicBody(WireObject, kw_only=True):
    refused = ("compaction", "container", "mcp_servers")
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[JsonObject] | None = None
    tools: list[JsonObject] | None = None
    tool_choice: _AnthropicToolChoice | None = None
    thread: _Thread | None = None
    max_tokens: parsing.PositiveCount | None = None
    temperature: parsing.Temperature | None = None
    top_p: parsing.TopP | None = None
    top_k: parsing.TopK | None = None
    stop_sequences: parsing.Stops | None = None
    stream: bool | None = None
    thinking: _AnthropicThinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _AnthropicFormat | None = None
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


class _ThreadExchange(msgspec.Struct, omit_defaults=True):
    """What one request adds to a thread. Only the first has a system prompt and tools."""

    messages: list[AnthropicMessage]
    system: str | list[JsonObject] | None = None
    tools: list[JsonObject] | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _ThreadLink:
    """A thread up to one request or reply. Two requests may continue the same reply."""

    earlier: "_ThreadLink | None"
    exchange: bytes
    """The `_ThreadExchange` as JSON, which takes a fraction of the memory."""

    def exchanges(self) -> list[_ThreadExchange]:
        encoded = []
        link: _ThreadLink | None = self
        while link is not None:
            encoded.append(link.exchange)
            link = link.earlier
        return decode_all(reversed(encoded), _ThreadExchange)


@dataclass(frozen=True, kw_only=True)
class _AnthropicRequest:
    body: _AnthropicBody
    """The body, with the whole conversation if it continues a thread."""
    thread: _ThreadLink | None = None

    @property
    def model(self) -> Any:
        return self.body.model

    @property
    def stream(self) -> bool | None:
        return self.body.stream

    def to_request(self) -> CompletionRequest:
        body = self.body
        if body.messages[-1].role == "assistant" and body.max_tokens:
            raise RequestError("This model cannot continue a reply. End `messages` with the user's.", param="messages")
        request_tools = AnthropicTools(body.tools or [])
        messages = [*system_messages(body.system), *read_messages(body.messages, request_tools)]
        choice = body.tool_choice or _AnthropicToolChoice("auto")
        requested = (body.output_config and body.output_config.format) or body.output_format
        schema = json_text(requested.schema) if requested else None
        return parsing.conversation_request(
            _edited(messages, body.context_management),
            list(request_tools.shown.values()),
            self._reasoning_settings() | (body.chat_template_kwargs or {}),
            parsing.sampling(
                max_tokens=body.max_tokens,
                temperature=body.temperature,
                top_p=body.top_p,
                top_k=body.top_k,
                stop=body.stop_sequences,
                json_schema=schema,
            ),
            tool_choice=_CHOICES[choice.type],
            forced_tool=(choice.name or "") if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            found_tools=list(request_tools.deferred.values()),
        )

    def writer(self, context: ReplyContext) -> MessagesWriter:
        if self.thread is None:
            return MessagesWriter(context, on_reply=None)
        return MessagesWriter(context, on_reply=functools.partial(_keep_thread, context.state, self.thread))

    def _reasoning_settings(self) -> dict[str, Any]:
        thinking = self.body.thinking or _AnthropicThinking("adaptive")
        configs = [self.body.output_config, *(message.output_config for message in self.body.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        off = thinking.type in ("disabled", "between_tools")
        return parsing.reasoning_settings(effort, on=bool(self.body.thinking), off=off, budget=thinking.budget_tokens)


def read(body: bytes, url_parameters: Mapping[str, str], recall: Recall) -> _AnthropicRequest:
    """Parse a request, and put the earlier messages of its thread before its own."""
    request = from_json(body, _AnthropicBody)
    if request.thread is None:
        return _AnthropicRequest(body=request)
    exchange = json_text(msgspec.to_builtins(_ThreadExchange(request.messages, request.system, request.tools))).encode()
    if request.thread.type == "create":
        return _AnthropicRequest(body=request, thread=_ThreadLink(earlier=None, exchange=exchange))
    if request.system or request.tools:
        raise RequestError("A thread keeps the `system` and `tools` that it was created with. Leave them out.")
    earlier = recall(request.thread.previous_message_id)
    if not isinstance(earlier, _ThreadLink):
        raise RequestError(
            "previous_message_id names no reply of a thread that this episode holds. Create the thread again, with "
            "the whole conversation.",
            status=404,
            code=THREAD_NOT_FOUND,
        )
    thread = _ThreadLink(earlier=earlier, exchange=exchange)
    exchanges = thread.exchanges()
    messages = [message for exchange in exchanges for message in exchange.messages]
    whole = replace(request, messages=messages, system=exchanges[0].system, tools=exchanges[0].tools)
    return _AnthropicRequest(body=whole, thread=thread)


def token_count(tokens: int) -> dict[str, Any]:
    """Write the body of a count of tokens."""
    return {"input_tokens": tokens}


def _keep_thread(state: ConversationState, request: _ThreadLink, reply_id: str, blocks: list[JsonObject]) -> None:
    """Keep a thread up to a reply. One that there is no room for is not found later, and the client resends it."""
    exchange = msgspec.json.encode(_ThreadExchange([AnthropicMessage("assistant", blocks)]))
    reply = _ThreadLink(earlier=request, exchange=exchange)
    size = len(request.exchange) + len(reply.exchange)
    if state.has_room(size):
        state.put(reply_id, reply, size)


def _edited(messages: list[Message], management: _ContextManagement | None) -> list[Message]:
    for index, edit in enumerate((management and management.edits) or ()):
        at = f"context_management.edits[{index}]"
        if kind_of(edit) != "clear_thinking_20251015":
            raise cannot_honor(f"An edit of type {kind_of(edit)!r:.80}", at, "Have the client shorten the history.")
        keep = from_object(edit, _ClearThinking, at).keep
        if isinstance(keep, _KeptTurns) and keep.type == "thinking_turns":
            messages = _with_recent_reasoning(messages, keep.value)
    return messages


def _with_recent_reasoning(messages: list[Message], turns: int) -> list[Message]:
    """Drop the reasoning of all but the last turns.

    A turn is all that the assistant does between two messages of the user, its calls and their results included.
    """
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
