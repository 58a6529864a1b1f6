"""Gemini's generateContent: the reply, whole or in chunks."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols.protocol import Head, data_events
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
    code = status_of(error)
    return {"error": {"code": code, "message": str(error), "status": _STATUSES.get(code, "INVALID_ARGUMENT")}}


class GeminiWriter:
    def __init__(self, head: Head, with_thoughts: bool, as_list: bool) -> None:
        self._envelope = {"responseId": head.call, "modelVersion": head.model}
        self._signature = base64.b64encode(head.call.encode()).decode()
        self._with_thoughts = with_thoughts
        self._as_list = as_list

    def whole(self, answers: list[CompletionResult]) -> Any:
        reply = self._ended(answers, with_parts=True)
        return [reply] if self._as_list else reply

    def opening(self, prompt_tokens: int) -> bytes:
        return b""

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        if not (spelled := self._parts(parts)):
            return b""
        content = {"role": "model", "parts": spelled}
        return data_events({**self._envelope, "candidates": [{"index": index, "content": content}]})

    def keep_alive(self) -> bytes:
        """A comment makes Google's clients lose the reply."""
        return b"\n"

    def closing(self, answers: list[CompletionResult]) -> bytes:
        return data_events(self._ended(answers, with_parts=False))

    def failure(self, error: LongreinError) -> bytes:
        return data_events(error_body(error))

    def _parts(self, parts: Sequence[Part]) -> list[dict[str, Any]]:
        spelled: list[dict[str, Any]] = []
        for part in parts:
            if isinstance(part, ToolCall):
                call = {"id": part.id, "name": part.name, "args": json.loads(part.arguments)}
                spelled.append({"functionCall": call, "thoughtSignature": self._signature})
            elif isinstance(part, Text):
                spelled.append({"text": part.text})
            elif self._with_thoughts:
                spelled.append({"text": part.text, "thought": True})
        return spelled

    def _ended(self, answers: list[CompletionResult], *, with_parts: bool) -> dict[str, Any]:
        candidates = [
            {
                "index": index,
                "content": {"role": "model", "parts": self._parts(answer.reply.parts * with_parts) or [{"text": ""}]},
                "finishReason": "MAX_TOKENS" if answer.finish_reason == "length" else "STOP",
            }
            for index, answer in enumerate(answers)
        ]
        prompt, sampled = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
        usage = {"promptTokenCount": prompt, "candidatesTokenCount": sampled, "totalTokenCount": prompt + sampled}
        usage["cachedContentTokenCount"] = answers[0].generation.cached_tokens
        return {**self._envelope, "candidates": candidates, "usageMetadata": usage}
