"""OpenAI's Responses: the reply, as a list of items or as the events that build that list."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols import openai, tools
from longrein.gateway.protocols.protocol import ReplyContext, named_events
from longrein.gateway.protocols.responses_tools import ClientTool, built_in_fields
from longrein.gateway.requests import CompletionResult
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Part, Reasoning, Text, ToolCall

_ResponseEvents = Iterator[dict[str, Any]]
_BUILT_IN_PREFIXES = {"local_shell_call": "lsh", "shell_call": "sh", "apply_patch_call": "apc"}


@dataclass(frozen=True, kw_only=True)
class _TextKind:
    """How one kind of running text is named in items and events."""

    field: str
    part_type: str
    part_event: str
    text_event: str


_TEXT = _TextKind(field="content", part_type="output_text", part_event="content_part", text_event="output_text")
_REASONING = _TextKind(
    field="summary", part_type="summary_text", part_event="reasoning_summary_part", text_event="reasoning_summary_text"
)
"""All reasoning goes in the summary, which is the one part that every client shows and sends back."""


class ResponsesWriter:
    """The `ReplyWriter` of OpenAI's Responses."""

    def __init__(
        self,
        context: ReplyContext,
        echoed: dict[str, Any],
        client_tools: dict[str, ClientTool],
        on_output: Callable[[list[dict[str, Any]]], None] | None,
    ) -> None:
        """Start a response. `echoed` has its id and what it repeats of the request. `on_output` gets its items."""
        self._on_output = on_output
        self._call_id = context.call_id
        self._vocabulary = context.vocabulary
        self._client_tools = client_tools
        self._items: list[dict[str, Any]] = []
        self._response = {
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            **echoed,
        }
        self._numbers = itertools.count()
        self._open: _TextKind | None = None
        self._written: list[str] = []

    def whole(self, results: list[CompletionResult]) -> Any:
        """Return the body of a response that is not streamed."""
        [result] = results
        for _ in itertools.chain(self._add(result.reply.parts), self._end(result)):
            pass  # Making the events builds the response.
        return self._response

    def opening(self, prompt_tokens: int) -> bytes:
        """Begin a stream."""
        return named_events([self._event(kind, response=self._response) for kind in ("created", "in_progress")])

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        """Stream the new pieces of a reply."""
        return named_events(self._add(parts))

    def keep_alive(self) -> bytes:
        """Send an event that changes nothing, since Codex does not count a comment."""
        return named_events([self._event("in_progress", response={**self._response, "output": [], "tools": []})])

    def closing(self, results: list[CompletionResult]) -> bytes:
        """End a stream."""
        return named_events(self._end(results[0]))

    def failure(self, error: LongreinError) -> bytes:
        """End a stream with an error."""
        problem = openai.error_body(error)["error"]
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": problem["message"]}}
        return named_events([self._event("failed", response=self._response)])

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _part_event(self, kind: str, text_kind: _TextKind, **fields: Any) -> dict[str, Any]:
        logprobs: dict[str, Any] = {"logprobs": []} if kind.startswith("output_text") else {}
        return self._item_event(kind, **{f"{text_kind.field}_index": 0}, **logprobs, **fields)

    def _begin_item(self, prefix: str, **fields: Any) -> dict[str, Any]:
        self._items.append({"id": f"{prefix}_{self._call_id}{len(self._items)}", "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_item(self, status: str = "completed") -> dict[str, Any]:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _add(self, parts: Sequence[Part]) -> _ResponseEvents:
        for part in parts:
            text_kind = {Text: _TEXT, Reasoning: _REASONING}.get(type(part))
            if text_kind is not self._open:
                yield from self._end_text()
            if isinstance(part, ToolCall):
                yield from self._add_call(part)
                continue
            assert text_kind is not None
            if self._open is None:
                yield from self._begin_text(text_kind)
            self._written.append(part.text)
            yield self._part_event(f"{text_kind.text_event}.delta", text_kind, delta=part.text)

    def _begin_text(self, text_kind: _TextKind) -> _ResponseEvents:
        self._open = text_kind
        self._written = []
        part: dict[str, Any] = {"type": text_kind.part_type, "text": ""}
        if text_kind is _TEXT:
            part["annotations"] = []
            yield self._begin_item("msg", type="message", role="assistant", content=[])
        else:
            yield self._begin_item("rs", type="reasoning", summary=[])
        self._items[-1][text_kind.field].append(part)
        yield self._part_event(f"{text_kind.part_event}.added", text_kind, part=part)

    def _end_text(self, status: str = "completed") -> _ResponseEvents:
        if text_kind := self._open:
            [part] = self._items[-1][text_kind.field]
            part["text"] = "".join(self._written)
            self._open = None
            yield self._part_event(f"{text_kind.text_event}.done", text_kind, text=part["text"])
            yield self._part_event(f"{text_kind.part_event}.done", text_kind, part=part)
            yield self._end_item(status)

    def _add_call(self, call: ToolCall) -> _ResponseEvents:
        client_tool = self._client_tools.get(call.name, ClientTool(item_type="function_call", name=call.name))
        fields = {"type": client_tool.item_type, "call_id": call.id}
        if client_tool.item_type == "tool_search_call":
            yield self._begin_item("tsc", **fields, execution="client", arguments=json.loads(call.arguments))
        elif client_tool.item_type == "custom_tool_call":
            yield from self._add_named_call("ctc", call, client_tool, "input", tools.custom_input(call.arguments))
        elif client_tool.item_type in _BUILT_IN_PREFIXES and (
            arguments := built_in_fields(client_tool.item_type, call.arguments)
        ):
            yield self._begin_item(_BUILT_IN_PREFIXES[client_tool.item_type], **fields, **arguments)
        else:  # Also where a built-in tool's item cannot hold what the model wrote. No arguments are made up for it.
            function = ClientTool(item_type="function_call", name=client_tool.name, namespace=client_tool.namespace)
            yield from self._add_named_call("fc", call, function, "arguments", call.arguments)
        yield self._end_item()

    def _add_named_call(
        self, prefix: str, call: ToolCall, client_tool: ClientTool, field: str, value: str
    ) -> _ResponseEvents:
        fields = {"type": client_tool.item_type, "call_id": call.id, "name": client_tool.name, field: ""}
        if client_tool.namespace:
            fields["namespace"] = client_tool.namespace
        yield self._begin_item(prefix, **fields)
        self._items[-1][field] = value
        yield self._item_event(f"{client_tool.item_type}_{field}.delta", delta=value)
        yield self._item_event(f"{client_tool.item_type}_{field}.done", name=client_tool.name, **{field: value})

    def _reasoning_tokens(self, result: CompletionResult) -> int:
        """Count the tokens of a reply's reasoning, or return 0 if the model's tokenizer is not known."""
        if self._vocabulary is None:
            return 0
        ids = self._vocabulary.encode(self._vocabulary.escape(result.reply.reasoning))
        return min(len(ids), result.completion_tokens)

    def _end(self, result: CompletionResult) -> _ResponseEvents:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        yield from self._end_text(status)
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(result)},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": usage}
        if self._on_output is not None:
            self._on_output(self._items)
        yield self._event(status, response=self._response)
