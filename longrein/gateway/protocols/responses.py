"""OpenAI's Responses: the request's settings, and the ways in which it continues an earlier one."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import xxhash
from msgspec import Meta

from longrein.gateway.conversation_state import Kept
from longrein.gateway.protocols import openai, parsing, tools
from longrein.gateway.protocols.fields import Object, Shape, Unused, cannot_honour, from_json, from_object, kind_of
from longrein.gateway.protocols.protocol import Head, Recall
from longrein.gateway.protocols.responses_conversations import find_conversation
from longrein.gateway.protocols.responses_items import (
    LASTING,
    Changes,
    Format,
    ReasoningSettings,
    TextSettings,
    read_items,
)
from longrein.gateway.protocols.responses_tools import TOOL_SEARCH, by_name, flat_name, read_tools
from longrein.gateway.protocols.responses_writer import ResponsesWriter
from longrein.gateway.request_body import MAX_MESSAGES, decode_all, json_text
from longrein.gateway.requests import CallChoice, CompletionRequest, Follows
from longrein.types.errors import RequestError

error_body = openai.error_body
_HAS_INSTRUCTIONS, _HAS_LASTING_ITEMS = 1, 2
"""A response's id has the sum of these, so that a request which continues it knows what to leave out and look for."""


class _NamedTool(Shape):
    type: Literal["function", "custom", "namespace", "shell", "local_shell", "apply_patch", "tool_search"]
    name: str | None = None
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name or self.type)


class _AllowedTools(Shape):
    type: str
    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class _ConversationName(Shape):
    id: str


class _CacheOptions(Shape):
    refused = ("prewarm",)
    comparison_response_id: Unused = None
    mode: Unused = None
    ttl: Unused = None


class _Body(openai.Fields, kw_only=True):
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
    input: str | Annotated[list[Object], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | _ConversationName | None = None
    tools: list[Object] | None = None
    tool_choice: CallChoice | Object | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: parsing.Count | None = None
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


class _Request:
    def __init__(self, body: _Body, recall: Recall) -> None:
        self.model = body.model
        self.stream = body.stream
        self._body = body
        self._input = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
        self._opening = [parsing.said("system", body.instructions)] if body.instructions else []
        self._changes = Changes()
        self._conversation = None
        self._follows = None
        if body.conversation and body.previous_response_id:
            raise RequestError("Give `conversation` or `previous_response_id`, and not both.", param="conversation")
        items = self._input
        lasting: list[Object] = []
        if body.conversation:
            name = body.conversation if isinstance(body.conversation, str) else body.conversation.id
            self._conversation = find_conversation(name, recall)
            items = [*self._conversation.read(), *items]
        elif body.previous_response_id is not None:
            self._follows, lasting = _earlier_response(body.previous_response_id, len(self._opening), recall)
            list(read_items(lasting, self._changes))  # Their messages are among the earlier turn's.
        self._messages = list(read_items(items, self._changes))
        self._lasting = [*lasting, *(item for item in items if kind_of(item) in LASTING)]
        self._offered = by_name([*read_tools(body.tools or [], "tools", self._changes.repeats), *self._changes.added])
        self._found = by_name(self._changes.found)

    def ask(self) -> CompletionRequest:
        body = self._body
        if body.truncation == "auto":
            raise cannot_honour("Truncation", "truncation", "Have the client shorten the history.")
        if "message.output_text.logprobs" in (body.include or ()):
            raise cannot_honour("A request for logprobs", "include", "Chat completions have them.")
        can_search = any(tool.callee.item_type == f"{TOOL_SEARCH}_call" for tool in self._offered.values())
        shown = [tool.function for tool in self._offered.values() if not (tool.deferred and can_search)]
        found = [tool.function for tool in self._found.values()]
        calls, allowed = self._choice()
        tools.check_allowed([*(tool.function for tool in self._offered.values()), *found], allowed)
        named = self._named_tool()
        effort = self._changes.effort or (body.reasoning.effort if body.reasoning else None)
        schema = _schema(self._changes.format or (body.text.format if body.text else None))
        return parsing.conversation_ask(
            [*self._opening, *self._messages],
            tools.only_allowed(shown, allowed),
            parsing.reasoning_settings(effort) | (body.chat_template_kwargs or {}),
            parsing.sampling(body.max_output_tokens, body.temperature, body.top_p, json_schema=schema),
            calls=calls,
            forced_tool=named.flat_name if named else None,
            parallel_calls=body.parallel_tool_calls is not False,
            found_tools=tools.only_allowed(found, allowed),
            follows=self._follows,
        )

    def writer(self, head: Head) -> ResponsesWriter:
        body = self._body
        marks = (_HAS_INSTRUCTIONS if self._opening else 0) + (_HAS_LASTING_ITEMS if self._lasting else 0)
        response_id = f"resp_{marks}_{head.call}"
        echoed = {
            "id": response_id,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }
        if self._lasting:
            _keep_lasting(head.kept, response_id, json_text(self._lasting).encode())
        on_output = None
        if self._conversation is not None:
            echoed["conversation"] = {"id": self._conversation.id}
            on_output = functools.partial(self._conversation.add_exchange, self._conversation.prepare(self._input))
        callees = {name: tool.callee for name, tool in (self._offered | self._found).items()}
        return ResponsesWriter(head, echoed, callees, on_output)

    def _choice(self) -> tuple[CallChoice, set[str] | None]:
        """Whether the model may or must call a tool, and the names of those that it may call, if it is not all."""
        choice = self._body.tool_choice or "auto"
        if isinstance(choice, str):
            return choice, None
        if kind_of(choice) != "allowed_tools":
            return "required", None
        allowed = from_object(choice, _AllowedTools, "tool_choice")
        groups = {tool.name for tool in allowed.tools if tool.type == "namespace"}
        grouped = {name for name, tool in (self._offered | self._found).items() if tool.callee.namespace in groups}
        return allowed.mode, grouped | {tool.flat_name for tool in allowed.tools if tool.type != "namespace"}

    def _named_tool(self) -> _NamedTool | None:
        choice = self._body.tool_choice
        if not isinstance(choice, dict) or kind_of(choice) == "allowed_tools":
            return None
        return from_object(choice, _NamedTool, "tool_choice")


def read(body: bytes, address: Mapping[str, str], recall: Recall) -> _Request:
    return _Request(from_json(body, _Body), recall)


def token_count(tokens: int) -> dict[str, Any]:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _earlier_response(response_id: str, at: int, recall: Recall) -> tuple[Follows, list[Object]]:
    """Its messages are those of a stored turn. What it changed in the tools and settings is only in memory."""
    missing = RequestError(
        f"previous_response_id is {response_id!r:.80}, which this episode does not hold. Send the whole conversation.",
        code="previous_response_not_found",
        param="previous_response_id",
    )
    if not (found := re.fullmatch(r"resp_([0-3])_(\w+)", response_id)):
        raise missing
    marks = int(found[1])
    lasting = recall(response_id) if marks & _HAS_LASTING_ITEMS else b"[]"
    if lasting is None:
        raise missing
    follows = Follows(call=found[2], dropped=1 if marks & _HAS_INSTRUCTIONS else 0, at=at)
    return follows, decode_all([lasting[1:-1]], Object)


def _keep_lasting(kept: Kept, response_id: str, items: bytes) -> None:
    """Most responses of an episode have the same ones, and share one copy."""
    digest = xxhash.xxh3_128_hexdigest(items)
    if kept.get(digest) is None and kept.has_room(len(items)):
        kept.put(digest, items, len(items))
    if kept.has_room(0):
        kept.put(response_id, kept.get(digest), 0)


def _schema(wanted: Format | None) -> str | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.schema is None:
        raise RequestError("text.format needs a schema.", param="text")
    return parsing.ANY_OBJECT if wanted.type == "json_object" else json_text(wanted.schema)
