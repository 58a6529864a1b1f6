"""OpenAI's Responses: the reply, as a list of items or as the events that build that list."""

import itertools
import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols import openai, tools
from longrein.gateway.protocols.protocol import Head, named_events
from longrein.gateway.protocols.responses_tools import Callee, built_in_fields
from longrein.gateway.requests import CompletionResult
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Part, Reasoning, Text, ToolCall

_Events = Iterator[dict[str, Any]]
_BUILT_IN_PREFIXES = {"local_shell_call": "lsh", "shell_call": "sh", "apply_patch_call": "apc"}


@dataclass(frozen=True)
class _Writing:
    """How one kind of running text is spelled."""

    field: str
    part_type: str
    part_event: str
    text_event: str


_TEXT = _Writing("content", "output_text", "content_part", "output_text")
_REASONING = _Writing("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")
"""All of it goes in the summary, which is the one part that every client shows and sends back."""


class ResponsesWriter:
    def __init__(
        self,
        head: Head,
        echoed: dict[str, Any],
        callees: dict[str, Callee],
        on_output: Callable[[list[dict[str, Any]]], None] | None,
    ) -> None:
        """`echoed` has the response's id and what it repeats of the request. `on_output` gets the finished items."""
        self._on_output = on_output
        self._call = head.call
        self._vocabulary = head.vocabulary
        self._callees = callees
        self._items: list[dict[str, Any]] = []
        self._response = {
            "object": "response",
            "created_at": int(time.time()),
            "model": head.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            **echoed,
        }
        self._numbers = itertools.count()
        self._open: _Writing | None = None
        self._written: list[str] = []

    def whole(self, answers: list[CompletionResult]) -> Any:
        deque(itertools.chain(self._add(answers[0].reply.parts), self._end(answers[0])), maxlen=0)
        return self._response

    def opening(self, prompt_tokens: int) -> bytes:
        return named_events([self._event(kind, response=self._response) for kind in ("created", "in_progress")])

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        return named_events(self._add(parts))

    def keep_alive(self) -> bytes:
        """Codex does not count a comment."""
        return named_events([self._event("in_progress", response={**self._response, "output": [], "tools": []})])

    def closing(self, answers: list[CompletionResult]) -> bytes:
        return named_events(self._end(answers[0]))

    def failure(self, error: LongreinError) -> bytes:
        problem = openai.error_body(error)["error"]
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": problem["message"]}}
        return named_events([self._event("failed", response=self._response)])

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _part_event(self, kind: str, writing: _Writing, **fields: Any) -> dict[str, Any]:
        logprobs: dict[str, Any] = {"logprobs": []} if kind.startswith("output_text") else {}
        return self._item_event(kind, **{f"{writing.field}_index": 0}, **logprobs, **fields)

    def _begin_item(self, prefix: str, **fields: Any) -> dict[str, Any]:
        self._items.append({"id": f"{prefix}_{self._call}{len(self._items)}", "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_item(self, status: str = "completed") -> dict[str, Any]:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _add(self, parts: Sequence[Part]) -> _Events:
        for part in parts:
            writing = {Text: _TEXT, Reasoning: _REASONING}.get(type(part))
            if writing is not self._open:
                yield from self._end_text()
            if isinstance(part, ToolCall):
                yield from self._add_call(part)
                continue
            assert writing is not None
            if self._open is None:
                yield from self._begin_text(writing)
            self._written.append(part.text)
            yield self._part_event(f"{writing.text_event}.delta", writing, delta=part.text)

    def _begin_text(self, writing: _Writing) -> _Events:
        self._open, self._written = writing, []
        part: dict[str, Any] = {"type": writing.part_type, "text": ""}
        if writing is _TEXT:
            part["annotations"] = []
            yield self._begin_item("msg", type="message", role="assistant", content=[])
        else:
            yield self._begin_item("rs", type="reasoning", summary=[])
        self._items[-1][writing.field].append(part)
        yield self._part_event(f"{writing.part_event}.added", writing, part=part)

    def _end_text(self, status: str = "completed") -> _Events:
        if writing := self._open:
            [part] = self._items[-1][writing.field]
            part["text"], self._open = "".join(self._written), None
            yield self._part_event(f"{writing.text_event}.done", writing, text=part["text"])
            yield self._part_event(f"{writing.part_event}.done", writing, part=part)
            yield self._end_item(status)

    def _add_call(self, call: ToolCall) -> _Events:
        callee = self._callees.get(call.name, Callee("function_call", call.name))
        fields = {"type": callee.item_type, "call_id": call.id}
        if callee.item_type == "tool_search_call":
            yield self._begin_item("tsc", **fields, execution="client", arguments=json.loads(call.arguments))
        elif callee.item_type == "custom_tool_call":
            yield from self._add_named_call("ctc", call, callee, "input", tools.custom_input(call.arguments))
        elif callee.item_type in _BUILT_IN_PREFIXES and (held := built_in_fields(callee.item_type, call.arguments)):
            yield self._begin_item(_BUILT_IN_PREFIXES[callee.item_type], **fields, **held)
        else:  # Also where a built-in tool's item cannot hold what the model wrote. No arguments are made up for it.
            function = Callee("function_call", callee.name, callee.namespace)
            yield from self._add_named_call("fc", call, function, "arguments", call.arguments)
        yield self._end_item()

    def _add_named_call(self, prefix: str, call: ToolCall, callee: Callee, field: str, value: str) -> _Events:
        fields = {"type": callee.item_type, "call_id": call.id, "name": callee.name, field: ""}
        if callee.namespace:
            fields["namespace"] = callee.namespace
        yield self._begin_item(prefix, **fields)
        self._items[-1][field] = value
        yield self._item_event(f"{callee.item_type}_{field}.delta", delta=value)
        yield self._item_event(f"{callee.item_type}_{field}.done", name=callee.name, **{field: value})

    def _end(self, answer: CompletionResult) -> _Events:
        status = "incomplete" if answer.finish_reason == "length" else "completed"
        yield from self._end_text(status)
        reasoning = self._vocabulary.encode(self._vocabulary.escape(answer.reply.reasoning))
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(reasoning), answer.completion_tokens)},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": usage}
        if self._on_output is not None:
            self._on_output(self._items)
        yield self._event(status, response=self._response)
