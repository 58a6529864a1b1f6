"""Gemini's generateContent."""

import base64
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from longrein.core.errors import LongreinError, RequestError
from longrein.core.messages import Message, Part, Reasoning, Text, ToolCall
from longrein.engines.client import Generation
from longrein.gateway.asks import Answer, Ask, CallChoice
from longrein.gateway.protocols import asking
from longrein.gateway.protocols.protocol import Head, data_events
from longrein.gateway.wire import MAX_MESSAGES, bad_input, decode, json_text, status_of, warn_of_unknown

_STATUSES = {401: "UNAUTHENTICATED", 404: "NOT_FOUND", 502: "UNAVAILABLE"}
_CHOICES: dict[str, CallChoice] = {
    "ANY": "required",
    "NONE": "none",
    "AUTO": "auto",
    "VALIDATED": "auto",
    "MODE_UNSPECIFIED": "auto",
}
_NAMING = ("properties", "defs", "$defs")
_USER_DATA = {"args", "response", "parametersJsonSchema", "responseJsonSchema", "default", "example"}
"""The keys under these are the user's own."""


class _Call(msgspec.Struct):
    name: str
    id: str | None = None
    args: Any = None
    response: Any = None
    parts: Any = None


class _Part(msgspec.Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    function_call: _Call | None = None
    function_response: _Call | None = None
    inline_data: Any = None
    file_data: Any = None
    executable_code: Any = None
    code_execution_result: Any = None


class _Content(msgspec.Struct):
    role: Literal["user", "model", "function", "tool", ""] | None = None
    parts: list[_Part] = []


class _Instruction(msgspec.Struct):
    parts: list[_Part] = []


class _Declaration(msgspec.Struct, rename="camel"):
    name: str
    description: str | None = None
    parameters: Any = None
    parameters_json_schema: Any = None


class _Calling(msgspec.Struct, rename="camel"):
    mode: str = "AUTO"
    allowed_function_names: list[str] = []


class _ToolConfig(msgspec.Struct, rename="camel"):
    function_calling_config: _Calling = msgspec.field(default_factory=_Calling)


class _Thinking(msgspec.Struct, rename="camel"):
    include_thoughts: bool | None = None
    thinking_budget: int | None = None
    thinking_level: str | None = None


class _Settings(msgspec.Struct, rename="camel"):
    max_output_tokens: asking.Count | None = None
    temperature: asking.Temperature | None = None
    top_p: asking.TopP | None = None
    top_k: Annotated[float, Meta(ge=0, lt=2**30)] = 0  # Google's Python client sends a float.
    stop_sequences: asking.Stops | None = None
    seed: int | None = None
    presence_penalty: asking.Penalty | None = None
    frequency_penalty: asking.Penalty | None = None
    candidate_count: asking.Replies = 1
    response_mime_type: Literal["text/plain", "application/json"] = "text/plain"
    response_schema: Any = None
    response_json_schema: Any = None
    response_modalities: list[str] = []
    response_logprobs: bool = False
    thinking_config: _Thinking = msgspec.field(default_factory=_Thinking)


class _Body(msgspec.Struct, rename="camel"):
    contents: Annotated[list[_Content], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system_instruction: _Instruction = msgspec.field(default_factory=_Instruction)
    tools: list[dict[str, Any]] = []
    tool_config: _ToolConfig = msgspec.field(default_factory=_ToolConfig)
    generation_config: _Settings = msgspec.field(default_factory=_Settings)
    cached_content: Any = None
    # These have no bearing on a reply.
    model: Any = None
    safety_settings: Any = None
    labels: Any = None


@dataclass(frozen=True)
class _Request:
    body: _Body
    model: str
    stream: bool
    as_list: bool
    """A stream that is not asked for as events is a JSON list of chunks."""

    def ask(self) -> Ask:
        body, settings = self.body, self.body.generation_config
        calling, thinking = body.tool_config.function_calling_config, settings.thinking_config
        mode, tools, allowed = calling.mode.upper(), list(self._tools()), calling.allowed_function_names
        if mode not in _CHOICES:
            raise RequestError(f"The function calling mode {calling.mode!r:.80} is none of AUTO, ANY and NONE.")
        forced = allowed[0] if mode == "ANY" and len(allowed) == 1 else None
        asking.refuse(
            cachedContent=body.cached_content,
            responseModalities={name.upper() for name in settings.response_modalities} - {"TEXT"},
            responseLogprobs=settings.response_logprobs,
            allowedFunctionNames=allowed and not forced and {t["function"]["name"] for t in tools} - set(allowed),
        )
        schema = settings.response_json_schema or _json_schema(settings.response_schema)
        wants_json = asking.ANY_OBJECT if settings.response_mime_type == "application/json" else None
        system = "".join(map(_text, body.system_instruction.parts))
        effort, budget = thinking.thinking_level and thinking.thinking_level.lower(), thinking.thinking_budget
        return asking.conversation_ask(
            [*([asking.said("system", system)] if system else []), *_messages(body.contents)],
            tools,
            asking.reasoning_settings(effort, off=budget == 0, budget=budget),
            asking.sampling(
                settings.max_output_tokens,
                settings.temperature,
                settings.top_p,
                int(settings.top_k),
                settings.stop_sequences,
                seed=settings.seed,
                presence_penalty=settings.presence_penalty,
                frequency_penalty=settings.frequency_penalty,
                json_schema=json_text(schema) if schema else wants_json,
            ),
            calls=_CHOICES[mode],
            forced_tool=forced,
            replies=settings.candidate_count,
        )

    def writer(self, head: Head) -> "_Writer":
        return _Writer(head, self.body.generation_config.thinking_config.include_thoughts is not False, self.as_list)

    def _tools(self) -> Iterator[asking.Tool]:
        for kind, value in itertools.chain.from_iterable(group.items() for group in self.body.tools):
            if kind != "functionDeclarations":
                asking.leave_out_hosted_tool(kind)
                continue
            with bad_input("functionDeclarations"):
                declarations = msgspec.convert(value, list[_Declaration])
            for each in declarations:
                schema = each.parameters_json_schema or _json_schema(each.parameters)
                yield asking.function_tool(each.name, each.description, schema)


def read(body: bytes, address: Mapping[str, str]) -> _Request:
    with bad_input():
        fields = _camel_case(decode(body, dict[str, Any]))
        fields = fields.get("generateContentRequest", fields)  # As countTokens may wrap it.
        request = msgspec.convert(fields, _Body)
    warn_of_unknown(fields, _Body)
    warn_of_unknown(fields.get("generationConfig", {}), _Settings)
    chunked, events = address.get("action") == "streamGenerateContent", address.get("alt") == "sse"
    if address.get("action") not in (None, "generateContent", "streamGenerateContent"):
        raise RequestError(f"This gateway has no {address['action']!r:.80} for a model.", status=404)
    return _Request(request, address["model"], chunked and events, chunked and not events)


def token_count(tokens: int) -> dict[str, Any]:
    return {"totalTokens": tokens}


def error_body(error: LongreinError) -> dict[str, Any]:
    code = status_of(error)
    return {"error": {"code": code, "message": str(error), "status": _STATUSES.get(code, "INVALID_ARGUMENT")}}


def _camel_case(value: Any, *, names: bool = False) -> Any:
    """Google's API takes a key in either case and null as absent, and its own clients mix all of that."""
    if isinstance(value, list):
        return list(map(_camel_case, value))
    if not isinstance(value, dict):
        return value
    if names:
        return {name: _camel_case(schema) for name, schema in value.items()}
    renamed = {
        re.sub(r"_([a-z])", lambda m: m[1].upper(), key): item for key, item in value.items() if item is not None
    }
    return {k: item if k in _USER_DATA else _camel_case(item, names=k in _NAMING) for k, item in renamed.items()}


def _json_schema(schema: Any) -> Any:
    """Gemini's own schemas write their types in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    changed = {key: _json_schema(schema[key]) for key in ("items", "anyOf", "additionalProperties") if key in schema}
    for key in filter(lambda key: isinstance(schema.get(key), dict), _NAMING):
        changed[key] = {name: _json_schema(each) for name, each in schema[key].items()}
    return schema | changed | ({"type": schema["type"].lower()} if isinstance(schema.get("type"), str) else {})


def _text(part: _Part) -> str:
    for kind in ("inline_data", "file_data", "executable_code", "code_execution_result"):
        if getattr(part, kind) is not None:
            asking.refuse_part(kind)
    if part.function_call or part.function_response:
        raise RequestError("A functionCall belongs to the model, and a functionResponse to the user.", param="contents")
    return part.text or ""


def _messages(contents: list[_Content]) -> Iterator[Message]:
    made_up = (f"call{number:05}" for number in itertools.count())  # Ids are optional here.
    unanswered: list[ToolCall] = []

    def part_of(part: _Part) -> Part:
        if call := part.function_call:
            return ToolCall(call.id or next(made_up), call.name, asking.spelled(call.args or {}))
        return Reasoning(_text(part)) if part.thought else Text(_text(part))

    # Clients keep each chunk of a streamed reply as a content of its own.
    for is_model, run in itertools.groupby(contents, lambda content: content.role == "model"):
        if is_model:
            yield (reply := asking.assistant([part_of(part) for content in run for part in content.parts]))
            unanswered = reply.calls
            continue
        for content in run:
            results = [part.function_response for part in content.parts if part.function_response]
            yield from (_result(result, unanswered) for result in results)
            if (text := "".join(_text(part) for part in content.parts if not part.function_response)) or not results:
                yield asking.said("user", text)


def _result(result: _Call, unanswered: list[ToolCall]) -> Message:
    if result.parts:
        asking.refuse_part("functionResponse.parts")
    call = min(unanswered, key=lambda call: (call.id != result.id, call.name != result.name), default=None)
    if call is not None:
        unanswered.remove(call)
    match result.response:  # It has to be an object, so clients wrap their text.
        case {"output": str(text), **rest} | {"result": str(text), **rest} | {"content": str(text), **rest} if not rest:
            pass
        case other:
            text = asking.spelled(other)
    return asking.said("tool", text, call.id if call else result.id or "")


class _Writer:
    def __init__(self, head: Head, with_thoughts: bool, as_list: bool) -> None:
        self._envelope = {"responseId": head.call, "modelVersion": head.model}
        self._signature = base64.b64encode(head.call.encode()).decode()
        self._with_thoughts = with_thoughts
        self._as_list = as_list

    def whole(self, answers: list[Answer]) -> Any:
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

    def closing(self, answers: list[Answer]) -> bytes:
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

    def _ended(self, answers: list[Answer], *, with_parts: bool) -> dict[str, Any]:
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
