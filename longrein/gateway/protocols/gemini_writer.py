"""Gemini's generateContent: the reply, whole or in chunks."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols.protocol import ReplyContext, data_events
from longrein.gateway.request_body import status_of
from longrein.gateway.requests import CompletionResult
from longrein.types.errors import LongreinError
from longrein.types.messages import Part, Text, ToolCall

_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
}


def error_body(error: LongreinError) -> dict[str, Any]:
    """Put an error in Google's form."""
    code = status_of(error)
    return {"error": {"code": code, "message": str(error), "status": _STATUSES.get(code, "INVALID_ARGUMENT")}}


class GeminiWriter:
    """The `ReplyWriter` of Gemini's generateContent."""

    def __init__(self, context: ReplyContext, *, with_thoughts: bool, as_list: bool) -> None:
        self._envelope = {"responseId": context.call_id, "modelVersion": context.model}
        self._signature = base64.b64encode(context.call_id.encode()).decode()
        self._with_thoughts = with_thoughts
        self._as_list = as_list

    def whole(self, results: list[CompletionResult]) -> Any:
        """Return the body of a response that is not streamed."""
        reply = self._ended(results, with_parts=True)
        return [reply] if self._as_list else reply

    def opening(self, prompt_tokens: int) -> bytes:
        """Begin a stream."""
        return b""

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        """Stream the new pieces of a reply."""
        wire_parts = self._parts(parts)
        if not wire_parts:
            return b""
        content = {"role": "model", "parts": wire_parts}
        return data_events({**self._envelope, "candidates": [{"index": index, "content": content}]})

    def keep_alive(self) -> bytes:
        """Send a blank line, since a comment makes Google's clients lose the reply."""
        return b"\n"

    def closing(self, results: list[CompletionResult]) -> bytes:
        """End a stream."""
        return data_events(self._ended(results, with_parts=False))

    def failure(self, error: LongreinError) -> bytes:
        """End a stream with an error."""
        return data_events(error_body(error))

    def _parts(self, parts: Sequence[Part]) -> list[dict[str, Any]]:
        wire_parts: list[dict[str, Any]] = []
        for part in parts:
            if isinstance(part, ToolCall):
                call = {"id": part.id, "name": part.name, "args": json.loads(part.arguments)}
                wire_parts.append({"functionCall": call, "thoughtSignature": self._signature})
            elif isinstance(part, Text):
                wire_parts.append({"text": part.text})
            elif self._with_thoughts:
                wire_parts.append({"text": part.text, "thought": True})
        return wire_parts

    def _ended(self, results: list[CompletionResult], *, with_parts: bool) -> dict[str, Any]:
        candidates = []
        for index, result in enumerate(results):
            parts = self._parts(result.reply.parts) if with_parts else []
            content = {"role": "model", "parts": parts or [{"text": ""}]}
            reason = "MAX_TOKENS" if result.finish_reason == "length" else "STOP"
            candidates.append({"index": index, "content": content, "finishReason": reason})
        prompt = results[0].prompt_tokens
        sampled = sum(result.completion_tokens for result in results)
        usage = {"promptTokenCount": prompt, "candidatesTokenCount": sampled, "totalTokenCount": prompt + sampled}
        usage["cachedContentTokenCount"] = results[0].generation.cached_tokens
        return {**self._envelope, "candidates": candidates, "usageMetadata": usage}
