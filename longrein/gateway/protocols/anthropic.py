"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from longrein.core.errors import LongreinError, RequestError
from longrein.core.messages import Message, Part, Reasoning, Text, ToolCall
from longrein.engines.client import Generation
from longrein.gateway.asks import Answer, Ask, CallChoice
from longrein.gateway.protocols import asking
from longrein.gateway.protocols.protocol import Head, named_events
from longrein.gateway.wire import MAX_MESSAGES, decode_request, json_text, status_of

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block, which is meant for the server, and changes within a conversation."""
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 502: "api_error"}
_CHOICES: dict[str, CallChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_Events = Iterator[dict[str, Any]]


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[_Block] | None" = None


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Any = None
    defer_loading: bool | None = None


class _Choice(msgspec.Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: str
    budget_tokens: int | None = None


class _Format(msgspec.Struct):
    schema: dict[str, Any]


class _Output(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(msgspec.Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    max_tokens: asking.Count | None = None
    temperature: asking.Temperature | None = None
    top_p: asking.TopP | None = None
    top_k: asking.TopK | None = None
    stop_sequences: asking.Stops | None = None
    stream: bool | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mcp_servers: Any = None
    container: Any = None
    # These have no bearing on a reply.
    model: Any = None
    metadata: Any = None
    service_tier: Any = None
    cache_control: Any = None

    def ask(self) -> Ask:
        asking.refuse(mcp_servers=self.mcp_servers, container=self.container)
        if self.messages[-1].role == "assistant" and self.max_tokens:
            raise RequestError("This model cannot continue a reply. End `messages` with the user's.", param="messages")
        (shown, deferred), choice = self._tools(), self.tool_choice or _Choice("auto")
        system = "".join(_text(block) for block in _blocks(self.system) if not block.text.startswith(_BILLING))
        messages = [asking.said("system", system)] if system else []
        for message in self.messages:
            messages += _messages(message, shown | deferred)
        thinking, output = self.thinking or _Thinking("adaptive"), self.output_config or _Output()
        schema = json_text(wanted.schema) if (wanted := output.format or self.output_format) else None
        settings = asking.reasoning_settings(
            output.effort, off=thinking.type == "disabled", budget=thinking.budget_tokens
        )
        return asking.conversation_ask(
            messages,
            list(shown.values()),
            settings | (self.chat_template_kwargs or {}),
            asking.sampling(
                self.max_tokens, self.temperature, self.top_p, self.top_k, self.stop_sequences, json_schema=schema
            ),
            calls=_CHOICES[choice.type],
            forced_tool=(choice.name or "") if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            found_tools=list(deferred.values()),
        )

    def writer(self, head: Head) -> "_Writer":
        return _Writer(head)

    def _tools(self) -> tuple[dict[str, asking.Tool], dict[str, asking.Tool]]:
        """A deferred tool is shown where a search finds it, so finding it does not change the start of the prompt."""
        shown, deferred = dict[str, asking.Tool](), dict[str, asking.Tool]()
        hosted_search = any("tool_search" in (tool.type or "") for tool in self.tools or ())  # No one here runs it.
        for tool in self.tools or ():
            if tool.type not in (None, "custom"):
                asking.leave_out_hosted_tool(tool.type)
                continue
            place = deferred if tool.defer_loading and not hosted_search else shown
            place[tool.name] = asking.function_tool(tool.name, tool.description, tool.input_schema)
        return shown, deferred


def read(body: bytes, address: Mapping[str, str]) -> _Request:
    return decode_request(body, _Request)


def token_count(tokens: int) -> dict[str, Any]:
    return {"input_tokens": tokens}


def error_body(error: LongreinError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _blocks(content: str | list[_Block] | None) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content or []


def _text(block: _Block) -> str:
    return block.text if block.type == "text" else asking.refuse_part(block.type)


def _messages(message: _Message, tools: dict[str, asking.Tool]) -> list[Message]:
    blocks = _blocks(message.content)
    if message.role == "assistant":
        return [asking.assistant(list(map(_part, blocks)))]

    def result_text(block: _Block) -> str:
        if block.type != "tool_reference":
            return _text(block)
        return asking.spelled(tools.get(block.tool_name, block.tool_name)) + "\n"

    results = [
        asking.said("tool", "".join(map(result_text, _blocks(block.content))), block.tool_use_id)
        for block in blocks
        if block.type == "tool_result"
    ]
    text = "".join(_text(block) for block in blocks if block.type != "tool_result")
    return [*results, asking.said(message.role, text)] if text or not results else results


def _part(block: _Block) -> Part:
    if block.type == "tool_use":
        return ToolCall(block.id, block.name, asking.spelled(block.input))
    return Reasoning(block.thinking) if block.type == "thinking" else Text(_text(block))


class _Writer:
    def __init__(self, head: Head) -> None:
        self._message = {"id": f"msg_{head.call}", "type": "message", "role": "assistant", "model": head.model}
        self._signature = head.call
        """Nothing checks it, but some harnesses drop thinking that has none."""
        self._index = -1
        self._open: str | None = None

    def whole(self, answers: list[Answer]) -> Any:
        [answer] = answers
        content = list(map(self._block, answer.reply.parts))
        return {**self._message, "content": content, **_ending(answer), "usage": _usage(answer)}

    def opening(self, prompt_tokens: int) -> bytes:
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
        return named_events(event for part in parts for event in self._add(part))

    def keep_alive(self) -> bytes:
        """Claude Code counts a ping only for ten minutes, and an empty delta for ever."""
        return named_events([self._delta(self._open, "") if self._open else {"type": "ping"}])

    def closing(self, answers: list[Answer]) -> bytes:
        ending = {"type": "message_delta", "delta": _ending(answers[0]), "usage": _usage(answers[0])}
        return named_events([*self._close(), ending, {"type": "message_stop"}])

    def failure(self, error: LongreinError) -> bytes:
        return named_events([error_body(error)])

    def _block(self, part: Part) -> dict[str, Any]:
        if isinstance(part, ToolCall):
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        return {"type": "thinking", "thinking": part.text, "signature": self._signature}

    def _add(self, part: Part) -> _Events:
        block = self._block(part)
        kind = block["type"]
        if kind != self._open:
            yield from self._close()
            self._index, self._open = self._index + 1, kind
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

    def _close(self) -> _Events:
        if self._open == "thinking":
            yield self._delta("signature", self._signature)
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None


def _ending(answer: Answer) -> dict[str, Any]:
    reason = {"length": "max_tokens", "stop_string": "stop_sequence", "end": "end_turn"}[answer.finish_reason]
    if answer.reply.calls and reason != "max_tokens":
        reason = "tool_use"
    return {"stop_reason": reason, "stop_sequence": answer.stop_string if reason == "stop_sequence" else None}


def _usage(answer: Answer) -> dict[str, Any]:
    """Cached tokens are not counted apart, since a stream gives the input's count before they are known."""
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens}
