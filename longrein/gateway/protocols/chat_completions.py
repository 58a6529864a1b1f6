"""OpenAI's chat completions: the request's settings and tools, and the reply."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from longrein.engines.generation import Generation
from longrein.gateway.protocols import openai, parsing, tools
from longrein.gateway.protocols.chat_messages import read_messages
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, from_json, from_object, kind_of
from longrein.gateway.protocols.protocol import Recall, ReplyContext
from longrein.gateway.request_body import MAX_MESSAGES, json_text
from longrein.gateway.requests import CompletionRequest, CompletionResult, ToolChoice
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.errors import RequestError
from longrein.types.messages import FunctionTool, Part, Text, ToolCall

error_body = openai.error_body


class _ChatGrammar(WireObject):
    syntax: str | None = None
    definition: str | None = None


class _InputFormat(WireObject):
    type: Literal["text", "grammar"]
    grammar: _ChatGrammar | None = None


class _ChatCustomDefinition(WireObject):
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class _ChatCustomTool(WireObject):
    type: str
    custom: _ChatCustomDefinition
    cache_control: Unused = None


class _ChatNamedTool(WireObject):
    type: Literal["function", "custom"]
    function: JsonObject | None = None
    custom: JsonObject | None = None

    @property
    def name(self) -> str:
        """The tool's name. Clients may give a whole tool where only that is needed."""
        return str((self.function or self.custom or {}).get("name") or "")


class _ChatAllowedTools(WireObject):
    mode: Literal["auto", "required"]
    tools: list[_ChatNamedTool]


class _ChatToolChoice(_ChatNamedTool):
    type: Literal["function", "custom", "allowed_tools"]  # type: ignore[assignment]
    allowed_tools: _ChatAllowedTools | None = None


class _ChatSchema(WireObject):
    schema: dict[str, Any] | None = None
    description: Unused = None
    name: Unused = None
    strict: Unused = None


class _ChatResponseFormat(WireObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _ChatSchema | None = None


class _ChatReasoning(WireObject):
    """The `reasoning` field, as OpenRouter takes it."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    summary: Unused = None


class _ChatThinking(WireObject):
    """The `thinking` field, as DeepSeek and Z.ai take it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _ChatRequest(openai.CompletionFields, kw_only=True):
    refused = ("audio", "continue_final_message", "function_call", "functions", "moderation", "web_search_options")
    messages: Annotated[list[msgspec.Raw], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[JsonObject] | None = None
    tool_choice: ToolChoice | _ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ChatResponseFormat | None = None
    max_completion_tokens: parsing.PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: openai.Alternatives | None = None
    modalities: list[str] | None = None
    reasoning_effort: str | None = None
    prediction: Unused = None
    prompt_cache_options: Unused = None
    verbosity: Unused = None
    # Other servers' fields.
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    enable_thinking: bool | None = None
    reasoning: _ChatReasoning | bool | None = None
    thinking: _ChatThinking | None = None
    cache_control: Unused = None

    def to_request(self) -> CompletionRequest:
        parsing.refuse(
            modalities=set(self.modalities or ()) - {"text"},
            add_generation_prompt=self.add_generation_prompt is False,
        )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        functions = [_as_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        choice = self.tool_choice or "auto"
        tool_choice: ToolChoice = choice if isinstance(choice, str) else "required"
        forced_tool = None
        if isinstance(choice, _ChatToolChoice) and choice.allowed_tools:
            allowed = {tool.name for tool in choice.allowed_tools.tools}
            tools.check_allowed(functions, allowed)
            functions = tools.only_allowed(functions, allowed)
            tool_choice = choice.allowed_tools.mode
        elif isinstance(choice, _ChatToolChoice):
            forced_tool = choice.name
        return parsing.conversation_request(
            read_messages(self.messages),
            functions,
            self._reasoning_settings() | (self.chat_template_kwargs or {}),
            self.sampling(self.max_completion_tokens or self.max_tokens, self._schema()),
            tool_choice=tool_choice,
            forced_tool=forced_tool,
            parallel_calls=self.parallel_tool_calls is not False,
            replies=self.n or 1,
            alternatives=self.top_logprobs or 0,
        )

    def writer(self, context: ReplyContext) -> "_ChatWriter":
        return _ChatWriter(context, self)

    def _reasoning_settings(self) -> dict[str, Any]:
        reasoning = (
            self.reasoning if isinstance(self.reasoning, _ChatReasoning) else _ChatReasoning(enabled=self.reasoning)
        )
        thinking = self.thinking or _ChatThinking("adaptive")
        return parsing.reasoning_settings(
            self.reasoning_effort or reasoning.effort,
            on=bool(self.enable_thinking or reasoning.enabled or self.thinking),
            off=self.enable_thinking is False or reasoning.enabled is False or thinking.type == "disabled",
            budget=reasoning.max_tokens or thinking.budget_tokens,
        )

    def _schema(self) -> str | None:
        requested = self.response_format
        if requested is None or requested.type == "text":
            return None
        if requested.type == "json_object":
            return parsing.ANY_OBJECT
        if requested.json_schema is None or requested.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema.", param="response_format")
        return json_text(requested.json_schema.schema)


def read(body: bytes, url_parameters: Mapping[str, str], recall: Recall) -> _ChatRequest:
    """Parse a request for a chat completion."""
    return from_json(body, _ChatRequest)


def _as_function(tool: JsonObject, at: str) -> FunctionTool:
    """Turn a tool into a function. One that is a function already goes to the template with all its keys."""
    if kind_of(tool) == "custom":
        custom = from_object(tool, _ChatCustomTool, at).custom
        grammar = (custom.format.grammar if custom.format else None) or _ChatGrammar()
        return tools.custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition)
    function = tool.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RequestError(f"{at} is neither a function with a name nor a custom tool.", param="tools")
    return tool


class _ChatWriter(openai.ChoicesWriter):
    def __init__(self, context: ReplyContext, request: _ChatRequest) -> None:
        super().__init__(context, request, "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
        self._replies = request.n or 1
        self._vocabulary = context.vocabulary
        self._wants_logprobs = bool(request.logprobs)
        self._custom_tools = {tool["custom"]["name"] for tool in request.tools or () if kind_of(tool) == "custom"}
        self._calls_sent = Counter[int]()
        self._tokens_sent = Counter[int]()

    def choice(self, index: int, result: CompletionResult) -> dict[str, Any]:
        message = result.reply.as_chat()
        if "tool_calls" in message:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(self._call, result.reply.calls))
        logprobs = {"content": self._logprobs(result.generation, 0)} if self._wants_logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": openai.finish_reason(result)}

    def opening(self, prompt_tokens: int) -> bytes:
        return self.chunks(*(_chunk(index, {"role": "assistant", "content": ""}) for index in range(self._replies)))

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        chunks = [_chunk(index, self._delta(index, part)) for part in parts]
        logprobs = self._logprobs(generation, self._tokens_sent[index]) if self._wants_logprobs else []
        if logprobs:
            self._tokens_sent[index] += len(logprobs)
            chunks = chunks or [_chunk(index, {})]
            chunks[-1]["logprobs"] = {"content": logprobs}
        return self.chunks(*chunks)

    def keep_alive(self) -> bytes:
        """Send an empty chunk, since Qwen Code does not count a comment."""
        return self.chunks(_chunk(0, {}))

    def last_chunk(self, index: int, result: CompletionResult) -> dict[str, Any]:
        return _chunk(index, {}, openai.finish_reason(result))

    def _logprobs(self, generation: Generation, start: int) -> list[msgspec.Raw]:
        """Describe each token from `start` on. They are encoded at once, as objects take several times the memory."""
        if self._vocabulary is None:
            return []
        entries = []
        for position in range(start, openai.visible_length(generation)):
            entry = _token_logprob(self._vocabulary, generation.logprobs[position], generation.ids[position])
            alternatives = generation.alternatives[position] if generation.alternatives else []
            entry["top_logprobs"] = [_token_logprob(self._vocabulary, *pair) for pair in alternatives]
            entries.append(msgspec.Raw(msgspec.json.encode(entry)))
        return entries

    def _delta(self, index: int, part: Part) -> dict[str, Any]:
        if not isinstance(part, ToolCall):
            return {"content" if isinstance(part, Text) else "reasoning_content": part.text}
        self._calls_sent[index] += 1
        return {"tool_calls": [{"index": self._calls_sent[index] - 1, **self._call(part)}]}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if call.name not in self._custom_tools:
            return call.as_chat()
        custom = {"name": call.name, "input": tools.custom_input(call.arguments)}
        return {"id": call.id, "type": "custom", "custom": custom}


def _chunk(index: int, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "finish_reason": finish_reason}


def _token_logprob(vocabulary: Vocabulary, logprob: float, token: int) -> dict[str, Any]:
    data = vocabulary.token_bytes(token)
    return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
