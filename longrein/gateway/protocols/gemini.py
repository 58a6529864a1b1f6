"""Gemini's generateContent: the request's settings and tools."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from longrein.gateway.protocols import gemini_writer, parsing, tools
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, cannot_honor, from_object
from longrein.gateway.protocols.gemini_contents import GeminiContent, GeminiInstruction, read_contents, system_messages
from longrein.gateway.protocols.gemini_schema import json_schema
from longrein.gateway.protocols.gemini_writer import GeminiWriter
from longrein.gateway.protocols.protocol import Recall, ReplyContext
from longrein.gateway.request_body import MAX_MESSAGES, bad_input, decode, json_text
from longrein.gateway.requests import CompletionRequest, ToolChoice
from longrein.types.errors import RequestError
from longrein.types.messages import FunctionTool

error_body = gemini_writer.error_body
_CHOICES: dict[str, ToolChoice] = {
    "ANY": "required",
    "NONE": "none",
    "AUTO": "auto",
    "VALIDATED": "auto",
    "MODE_UNSPECIFIED": "auto",
}
_USER_DATA = {"args", "response", "parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema"}
"""Some of the keys under these are the user's own."""


class _Declaration(WireObject, rename="camel"):
    name: str
    description: str | None = None
    parameters: Any = None
    parameters_json_schema: Any = None
    response: Any = None
    response_json_schema: Any = None
    behavior: Unused = None

    def as_function(self) -> FunctionTool:
        note = tools.result_note(_converted(self.response_json_schema or self.response))
        schema = _converted(self.parameters_json_schema or self.parameters)
        return parsing.function_tool(self.name, tools.with_notes(self.description, note), schema)


class _Declarations(WireObject, rename="camel"):
    function_declarations: list[_Declaration] = []


class _FunctionCallingConfig(WireObject, rename="camel"):
    mode: str = "AUTO"
    allowed_function_names: list[str] = []
    stream_function_call_arguments: Unused = None


class _ToolConfig(WireObject, rename="camel"):
    function_calling_config: _FunctionCallingConfig = msgspec.field(default_factory=_FunctionCallingConfig)
    include_server_side_tool_invocations: Unused = None
    retrieval_config: Unused = None


class _GeminiThinking(WireObject, rename="camel"):
    include_thoughts: bool | None = None
    thinking_budget: int | None = None
    thinking_level: str = "THINKING_LEVEL_UNSPECIFIED"


class _GenerationConfig(WireObject, rename="camel"):
    refused = ("audioTranscriptionConfig", "imageConfig", "logprobs", "responseLogprobs", "speechConfig")
    max_output_tokens: parsing.PositiveCount | None = None
    temperature: parsing.Temperature | None = None
    top_p: parsing.TopP | None = None
    top_k: Annotated[float, Meta(ge=0, lt=2**30, multiple_of=1)] = 0  # Google's Python client sends a float.
    stop_sequences: parsing.Stops | None = None
    seed: int | None = None
    presence_penalty: parsing.Penalty | None = None
    frequency_penalty: parsing.Penalty | None = None
    candidate_count: parsing.Replies = 1
    response_mime_type: Literal["text/plain", "application/json"] = "text/plain"
    response_schema: Any = None
    response_json_schema: Any = None
    response_modalities: list[str] = []
    thinking_config: _GeminiThinking = msgspec.field(default_factory=_GeminiThinking)
    enable_enhanced_civic_answers: Unused = None
    media_resolution: Unused = None

    def schema(self) -> str | None:
        if schema := _converted(self.response_json_schema or self.response_schema):
            return json_text(schema)
        return parsing.ANY_OBJECT if self.response_mime_type == "application/json" else None

    def reasoning(self) -> dict[str, Any]:
        level = self.thinking_config.thinking_level.lower()
        budget = self.thinking_config.thinking_budget
        effort = None if level == "thinking_level_unspecified" else level
        return parsing.reasoning_settings(effort, off=budget == 0, budget=budget)


class _GeminiBody(WireObject, rename="camel"):
    refused = ("cachedContent", "continuationToken")
    contents: Annotated[list[GeminiContent], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system_instruction: GeminiInstruction = msgspec.field(default_factory=GeminiInstruction)
    tools: list[JsonObject] = []
    tool_config: _ToolConfig = msgspec.field(default_factory=_ToolConfig)
    generation_config: _GenerationConfig = msgspec.field(default_factory=_GenerationConfig)
    cache_control: Unused = None
    labels: Unused = None
    model: Unused = None
    safety_settings: Unused = None
    service_tier: Unused = None
    store: Unused = None


@dataclass(frozen=True, kw_only=True)
class _GeminiRequest:
    body: _GeminiBody
    model: str
    stream: bool
    as_list: bool
    """A stream that is not asked for as events is a JSON list of chunks."""

    def to_request(self) -> CompletionRequest:
        body = self.body
        settings = body.generation_config
        calling = body.tool_config.function_calling_config
        mode = calling.mode.upper()
        if mode not in _CHOICES:
            raise RequestError(f"The function calling mode {calling.mode!r:.80} is none of AUTO, ANY and NONE.")
        if {name.upper() for name in settings.response_modalities} - {"TEXT"}:
            raise cannot_honor("A reply that is not text", "generationConfig.responseModalities")
        functions = self._functions()
        allowed = calling.allowed_function_names
        tools.check_allowed(functions, allowed)
        forced_tool = allowed[0] if mode == "ANY" and len(allowed) == 1 else None
        return parsing.conversation_request(
            [*system_messages(body.system_instruction), *read_contents(body.contents)],
            functions if forced_tool else tools.only_allowed(functions, allowed or None),
            settings.reasoning(),
            parsing.sampling(
                max_tokens=settings.max_output_tokens,
                temperature=settings.temperature,
                top_p=settings.top_p,
                top_k=int(settings.top_k),
                stop=settings.stop_sequences,
                seed=settings.seed,
                presence_penalty=settings.presence_penalty,
                frequency_penalty=settings.frequency_penalty,
                json_schema=settings.schema(),
            ),
            tool_choice=_CHOICES[mode],
            forced_tool=forced_tool,
            replies=settings.candidate_count,
        )

    def writer(self, context: ReplyContext) -> GeminiWriter:
        with_thoughts = self.body.generation_config.thinking_config.include_thoughts is not False
        return GeminiWriter(context, with_thoughts=with_thoughts, as_list=self.as_list)

    def _functions(self) -> list[FunctionTool]:
        functions = []
        for index, group in enumerate(self.body.tools):
            others = {kind for kind, value in group.items() if value != []} - {"functionDeclarations"}
            if others:
                raise tools.provider_tool_error(min(others), f"tools[{index}]")
            declarations = from_object(group, _Declarations, f"tools[{index}]").function_declarations
            functions += [declaration.as_function() for declaration in declarations]
        return functions


def read(body: bytes, url_parameters: Mapping[str, str], recall: Recall) -> _GeminiRequest:
    """Parse a request, whose model and way of streaming are in its URL."""
    if url_parameters.get("action") not in (None, "generateContent", "streamGenerateContent"):
        raise RequestError(f"This gateway has no {url_parameters['action']!r:.80} for a model.", status=404)
    with bad_input():
        fields = _camel_case(decode(body, dict[str, Any]))
    if "action" not in url_parameters:
        fields = fields.get("generateContentRequest", fields)  # As countTokens may wrap it.
    chunked = url_parameters.get("action") == "streamGenerateContent"
    as_events = url_parameters.get("alt") == "sse"
    return _GeminiRequest(
        body=from_object(fields, _GeminiBody),
        model=url_parameters["model"],
        stream=chunked and as_events,
        as_list=chunked and not as_events,
    )


def token_count(tokens: int) -> dict[str, Any]:
    """Write the body of a count of tokens."""
    return {"totalTokens": tokens}


def _camel_case(value: Any) -> Any:
    """Put keys in camel case and drop nulls. Google's API takes either, and its own clients mix them."""
    if isinstance(value, list):
        return list(map(_camel_case, value))
    if not isinstance(value, dict):
        return value
    renamed = {
        re.sub(r"_([a-z])", lambda m: m[1].upper(), key): item for key, item in value.items() if item is not None
    }
    return {key: item if key in _USER_DATA else _camel_case(item) for key, item in renamed.items()}


def _converted(schema: Any) -> Any:
    json_text(schema)  # For its limit on nesting.
    return json_schema(schema)
