"""Anthropic's Messages: the reply, as a list of blocks or as the events that build that list."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols.protocol import ReplyContext, named_events
from longrein.gateway.request_body import status_of
from longrein.gateway.requests import CompletionResult
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Part, Text, ToolCall

THREAD_NOT_FOUND = "thread_not_found"
"""On this code, Anthropic's clients send the whole history again."""
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "api_error",
}
_MessageEvents = Iterator[dict[str, Any]]


def error_body(error: LongreinError) -> dict[str, Any]:
    """Put an error in Anthropic's form."""
    problem: dict[str, Any] = {"type": _ERROR_TYPES.get(status_of(error), "invalid_request_error")}
    problem["message"] = str(error)
    if isinstance(error, RequestError) and error.code == THREAD_NOT_FOUND:
        problem["details"] = {"error_code": error.code}
    return {"type": "error", "error": problem}


class MessagesWriter:
    """The `ReplyWriter` of Anthropic's Messages."""

    def __init__(self, context: ReplyContext, on_reply: Callable[[str, list[dict[str, Any]]], None] | None) -> None:
        """Start a reply. `on_reply` gets its id and its blocks, before the client has them all."""
        self._on_reply = on_reply
        self._message = {"id": f"msg_{context.call_id}", "type": "message", "role": "assistant", "model": context.model}
        self._signature = context.call_id
        """Nothing checks it, but some harnesses drop thinking that has none."""
        self._index = -1
        self._open_block_type: str | None = None

    def whole(self, results: list[CompletionResult]) -> Any:
        """Return the body of a response that is not streamed."""
        [result] = results
        self._report(result)
        content = list(map(self._block, result.reply.parts))
        return {**self._message, "content": content, **_ending(result), "usage": _usage(result)}

    def opening(self, prompt_tokens: int) -> bytes:
        """Begin a stream."""
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: dict[str, Any] = {
            **self._message,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return named_events([{"type": "message_start", "message": message}])

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        """Stream the new pieces of a reply."""
        return named_events(event for part in parts for event in self._add(part))

    def keep_alive(self) -> bytes:
        """Send an empty delta if a block is open, since Claude Code counts a ping only for ten minutes."""
        return named_events([self._delta(self._open_block_type, "") if self._open_block_type else {"type": "ping"}])

    def closing(self, results: list[CompletionResult]) -> bytes:
        """End a stream."""
        self._report(results[0])
        ending = {"type": "message_delta", "delta": _ending(results[0]), "usage": _usage(results[0])}
        return named_events([*self._close(), ending, {"type": "message_stop"}])

    def failure(self, error: LongreinError) -> bytes:
        """End a stream with an error."""
        return named_events([error_body(error)])

    def _report(self, result: CompletionResult) -> None:
        if self._on_reply is not None:
            self._on_reply(self._message["id"], list(map(self._block, result.reply.parts)))

    def _block(self, part: Part) -> dict[str, Any]:
        if isinstance(part, ToolCall):
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        return {"type": "thinking", "thinking": part.text, "signature": self._signature}

    def _add(self, part: Part) -> _MessageEvents:
        block = self._block(part)
        kind = block["type"]
        if kind != self._open_block_type:
            yield from self._close()
            self._index += 1
            self._open_block_type = kind
            blank = {"text": "", "thinking": "", "signature": "", "input": {}}
            start = {key: blank.get(key, value) for key, value in block.items()}
            yield {"type": "content_block_start", "index": self._index, "content_block": start}
        if isinstance(part, ToolCall):
            yield self._delta("input_json", part.arguments, "partial_json")
            yield from self._close()
        else:
            yield self._delta(kind, part.text)

    def _delta(self, kind: str, text: str, field: str | None = None) -> dict[str, Any]:
        delta = {"type": f"{kind}_delta", field or kind: text}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> _MessageEvents:
        if self._open_block_type == "thinking":
            yield self._delta("signature", self._signature)
        if self._open_block_type is not None:
            yield {"type": "content_block_stop", "index": self._index}
        self._open_block_type = None


def _ending(result: CompletionResult) -> dict[str, Any]:
    reason = {"length": "max_tokens", "stop_string": "stop_sequence", "end": "end_turn"}[result.finish_reason]
    if result.reply.calls and reason != "max_tokens":
        reason = "tool_use"
    return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}


def _usage(result: CompletionResult) -> dict[str, Any]:
    """Report the usage. Cached tokens are not apart, since a stream counts its input before they are known."""
    return {"input_tokens": result.prompt_tokens, "output_tokens": result.completion_tokens}
