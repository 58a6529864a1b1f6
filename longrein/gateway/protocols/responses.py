"""OpenAI's Responses: the request's settings, and the ways in which it continues an earlier one."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import xxhash
from msgspec import Meta

from longrein.gateway.conversation_state import ConversationState
from longrein.gateway.protocols import openai, parsing, tools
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
from longrein.gateway.protocols.responses_conversations import find_conversation
from longrein.gateway.protocols.responses_items import (
    LASTING_ITEM_TYPES,
    LastingChanges,
    ReasoningSettings,
    TextFormat,
    TextSettings,
    read_items,
)
from longrein.gateway.protocols.responses_tools import TOOL_SEARCH, by_name, flat_name, read_tools
from longrein.gateway.protocols.responses_writer import ResponsesWriter
from longrein.gateway.request_body import MAX_MESSAGES, decode_all, json_text
from longrein.gateway.requests import CompletionRequest, PreviousCall, ToolChoice
from longrein.types.errors import RequestError
from longrein.types.messages import Message

error_body = openai.error_body
_HAS_INSTRUCTIONS = 1
_HAS_LASTING_ITEMS = 2
"""A response's id has the sum of these, so that a request which continues it knows what to leave out and look for."""


class _ResponsesNamedTool(WireObject):
    type: Literal["function", "custom", "namespace", "shell", "local_shell", "apply_patch", "tool_search"]
    name: str | None = None
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name or self.type)


class _AllowedTools(WireObject):
    type: str
    mode: Literal["auto", "required"]
    tools: list[_ResponsesNamedTool]


class _ConversationName(WireObject):
    id: str


class _CacheOptions(WireObject):
    refused = ("prewarm",)
    comparison_response_id: Unused = None
    mode: Unused = None
    ttl: Unused = None


class _ResponsesBody(openai.OpenAIFields, kw_only=True):
    refused = (
        "background",
        "background_options",
        "context_management",
        "moderation",
        "multi_agent",
        "personality",
        "prompt",
        "top_logprobs",
    )
    input: str | Annotated[list[JsonObject], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | _ConversationName | None = None
    tools: list[JsonObject] | None = None
    tool_choice: ToolChoice | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: parsing.PositiveCount | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] | None = None
    truncation: str | None = None
    prompt_cache_options: _CacheOptions | None = None
    access_programs: Unused = None
    client_metadata: Unused = None
    image: Unused = None
    max_tool_calls: Unused = None
    """It counts only the tools that OpenAI runs."""
    storage_routing: Unused = None


class _ResponsesRequest:
    def __init__(self, body: _ResponsesBody, recall: Recall) -> None:
        self.model = body.model
        self.stream = body.stream
        self._body = body
        self._input = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
        self._opening = [Message.of_text("system", body.instructions)] if body.instructions else []
        self._changes = LastingChanges()
        self._conversation = None
        self._previous_call = None
        if body.conversation and body.previous_response_id:
            raise RequestError("Give `conversation` or `previous_response_id`, and not both.", param="conversation")
        items = self._input
        lasting: list[JsonObject] = []
        if body.conversation:
            name = body.conversation if isinstance(body.conversation, str) else body.conversation.id
            self._conversation = find_conversation(name, recall)
            items = [*self._conversation.read(), *items]
        elif body.previous_response_id is not None:
            self._previous_call, lasting = _earlier_response(body.previous_response_id, len(self._opening), recall)
            list(read_items(lasting, self._changes))  # Their messages are among the earlier turn's.
        self._messages = list(read_items(items, self._changes))
        self._lasting = [*lasting, *(item for item in items if kind_of(item) in LASTING_ITEM_TYPES)]
        self._offered_tools = by_name(
            [*read_tools(body.tools or [], "tools", self._changes.repeats), *self._changes.added]
        )
        self._found_tools = by_name(self._changes.found)

    def to_request(self) -> CompletionRequest:
        body = self._body
        if body.truncation == "auto":
            raise cannot_honor("Truncation", "truncation", "Have the client shorten the history.")
        if "message.output_text.logprobs" in (body.include or ()):
            raise cannot_honor("A request for logprobs", "include", "Chat completions have them.")
        can_search = any(tool.client_tool.item_type == f"{TOOL_SEARCH}_call" for tool in self._offered_tools.values())
        shown = [tool.function for tool in self._offered_tools.values() if not (tool.deferred and can_search)]
        found_tools = [tool.function for tool in self._found_tools.values()]
        tool_choice, allowed = self._choice()
        tools.check_allowed([*(tool.function for tool in self._offered_tools.values()), *found_tools], allowed)
        named = self._named_tool()
        effort = self._changes.effort or (body.reasoning.effort if body.reasoning else None)
        schema = _schema(self._changes.format or (body.text.format if body.text else None))
        return parsing.conversation_request(
            [*self._opening, *self._messages],
            tools.only_allowed(shown, allowed),
            parsing.reasoning_settings(effort) | (body.chat_template_kwargs or {}),
            parsing.sampling(
                max_tokens=body.max_output_tokens, temperature=body.temperature, top_p=body.top_p, json_schema=schema
            ),
            tool_choice=tool_choice,
            forced_tool=named.flat_name if named else None,
            parallel_calls=body.parallel_tool_calls is not False,
            found_tools=tools.only_allowed(found_tools, allowed),
            previous_call=self._previous_call,
        )

    def writer(self, context: ReplyContext) -> ResponsesWriter:
        body = self._body
        flags = (_HAS_INSTRUCTIONS if self._opening else 0) + (_HAS_LASTING_ITEMS if self._lasting else 0)
        response_id = f"resp_{flags}_{context.call_id}"
        echoed = {
            "id": response_id,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }
        if self._lasting:
            _keep_lasting(context.state, response_id, json_text(self._lasting).encode())
        on_output = None
        if self._conversation is not None:
            echoed["conversation"] = {"id": self._conversation.id}
            on_output = functools.partial(self._conversation.add_exchange, self._conversation.prepare(self._input))
        client_tools = {name: tool.client_tool for name, tool in (self._offered_tools | self._found_tools).items()}
        return ResponsesWriter(context, echoed, client_tools, on_output)

    def _choice(self) -> tuple[ToolChoice, set[str] | None]:
        """Say whether the model may or must call a tool, and name those that it may call if that is not all."""
        choice = self._body.tool_choice or "auto"
        if isinstance(choice, str):
            return choice, None
        if kind_of(choice) != "allowed_tools":
            return "required", None
        allowed = from_object(choice, _AllowedTools, "tool_choice")
        groups = {tool.name for tool in allowed.tools if tool.type == "namespace"}
        grouped = {
            name
            for name, tool in (self._offered_tools | self._found_tools).items()
            if tool.client_tool.namespace in groups
        }
        return allowed.mode, grouped | {tool.flat_name for tool in allowed.tools if tool.type != "namespace"}

    def _named_tool(self) -> _ResponsesNamedTool | None:
        choice = self._body.tool_choice
        if not isinstance(choice, dict) or kind_of(choice) == "allowed_tools":
            return None
        return from_object(choice, _ResponsesNamedTool, "tool_choice")


def read(body: bytes, url_parameters: Mapping[str, str], recall: Recall) -> _ResponsesRequest:
    """Parse a request, with what it continues."""
    return _ResponsesRequest(from_json(body, _ResponsesBody), recall)


def token_count(tokens: int) -> dict[str, Any]:
    """Write the body of a count of tokens."""
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _earlier_response(response_id: str, insert_at: int, recall: Recall) -> tuple[PreviousCall, list[JsonObject]]:
    """Find a response's stored call, and its changes to the tools and settings, which are only in memory."""
    missing = RequestError(
        f"previous_response_id is {response_id!r:.80}, which this episode does not hold. Send the whole conversation.",
        code="previous_response_not_found",
        param="previous_response_id",
    )
    match = re.fullmatch(r"resp_([0-3])_(\w+)", response_id)
    if match is None:
        raise missing
    flags = int(match[1])
    lasting = recall(response_id) if flags & _HAS_LASTING_ITEMS else b"[]"
    if lasting is None:
        raise missing
    previous_call = PreviousCall(call_id=match[2], dropped=1 if flags & _HAS_INSTRUCTIONS else 0, insert_at=insert_at)
    return previous_call, decode_all([lasting[1:-1]], JsonObject)


def _keep_lasting(state: ConversationState, response_id: str, items: bytes) -> None:
    """Keep a response's lasting items. Most responses of an episode have the same ones, and share one copy."""
    digest = xxhash.xxh3_128_hexdigest(items)
    if state.get(digest) is None and state.has_room(len(items)):
        state.put(digest, items, len(items))
    if state.has_room(0):
        state.put(response_id, state.get(digest), 0)


def _schema(requested: TextFormat | None) -> str | None:
    if requested is None or requested.type == "text":
        return None
    if requested.type == "json_schema" and requested.schema is None:
        raise RequestError("text.format needs a schema.", param="text")
    return parsing.ANY_OBJECT if requested.type == "json_object" else json_text(requested.schema)
