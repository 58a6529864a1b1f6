"""OpenAI's chat completions: the request's settings and tools, and the reply."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from longrein.engines.generation import Generation
from longrein.gateway.protocols import openai, parsing, tools
from longrein.gateway.protocols.chat_messages import read_messages
from longrein.gateway.protocols.fields import Object, Shape, Unused, from_json, from_object, kind_of
from longrein.gateway.protocols.protocol import Head, Recall
from longrein.gateway.request_body import MAX_MESSAGES, json_text
from longrein.gateway.requests import CallChoice, CompletionRequest, CompletionResult
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.errors import RequestError
from longrein.types.messages import Part, Text, ToolCall

error_body = openai.error_body


class _Grammar(Shape):
    syntax: str | None = None
    definition: str | None = None


class _InputFormat(Shape):
    type: Literal["text", "grammar"]
    grammar: _Grammar | None = None


class _Custom(Shape):
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class _CustomTool(Shape):
    type: str
    custom: _Custom
    cache_control: Unused = None


class _NamedTool(Shape):
    type: Literal["function", "custom"]
    function: Object | None = None
    custom: Object | None = None

    @property
    def name(self) -> str:
        """Clients may give a whole tool where only its name is needed."""
        return str((self.function or self.custom or {}).get("name") or "")


class _Allowed(Shape):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class _Choice(_NamedTool):
    type: Literal["function", "custom", "allowed_tools"]  # type: ignore[assignment]
    allowed_tools: _Allowed | None = None


class _Schema(Shape):
    schema: dict[str, Any] | None = None
    description: Unused = None
    name: Unused = None
    strict: Unused = None


class _ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Reasoning(Shape):
    """As OpenRouter takes it."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    summary: Unused = None


class _Thinking(Shape):
    """As DeepSeek and Z.ai take it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Request(openai.CompletionFields, kw_only=True):
    refused = ("audio", "continue_final_message", "function_call", "functions", "moderation", "web_search_options")
    messages: Annotated[list[msgspec.Raw], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[Object] | None = None
    tool_choice: CallChoice | _Choice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    max_completion_tokens: parsing.Count | None = None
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
    reasoning: _Reasoning | bool | None = None
    thinking: _Thinking | None = None
    cache_control: Unused = None

    def ask(self) -> CompletionRequest:
        parsing.refuse(
            modalities=set(self.modalities or ()) - {"text"},
            add_generation_prompt=self.add_generation_prompt is False,
        )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        functions = [_as_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        choice = self.tool_choice or "auto"
        calls: CallChoice = choice if isinstance(choice, str) else "required"
        forced = None
        if isinstance(choice, _Choice) and choice.allowed_tools:
            allowed = {tool.name for tool in choice.allowed_tools.tools}
            tools.check_allowed(functions, allowed)
            functions = tools.only_allowed(functions, allowed)
            calls = choice.allowed_tools.mode
        elif isinstance(choice, _Choice):
            forced = choice.name
        return parsing.conversation_ask(
            read_messages(self.messages),
            functions,
            self._reasoning_settings() | (self.chat_template_kwargs or {}),
            self.sampling(self.max_completion_tokens or self.max_tokens, self._schema()),
            calls=calls,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls is not False,
            replies=self.n or 1,
            alternatives=self.top_logprobs or 0,
        )

    def writer(self, head: Head) -> "_Writer":
        return _Writer(head, self)

    def _reasoning_settings(self) -> dict[str, Any]:
        reasoning = self.reasoning if isinstance(self.reasoning, _Reasoning) else _Reasoning(enabled=self.reasoning)
        thinking = self.thinking or _Thinking("adaptive")
        return parsing.reasoning_settings(
            self.reasoning_effort or reasoning.effort,
            on=bool(self.enable_thinking or reasoning.enabled or self.thinking),
            off=self.enable_thinking is False or reasoning.enabled is False or thinking.type == "disabled",
            budget=reasoning.max_tokens or thinking.budget_tokens,
        )

    def _schema(self) -> str | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return parsing.ANY_OBJECT
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema.", param="response_format")
        return json_text(wanted.json_schema.schema)


def read(body: bytes, address: Mapping[str, str], recall: Recall) -> _Request:
    return from_json(body, _Request)


def _as_function(tool: Object, at: str) -> parsing.Tool:
    """A function goes to the template as it was sent, with all its keys."""
    if kind_of(tool) == "custom":
        custom = from_object(tool, _CustomTool, at).custom
        grammar = (custom.format.grammar if custom.format else None) or _Grammar()
        return tools.custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition)
    if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
        raise RequestError(f"{at} is neither a function with a name nor a custom tool.", param="tools")
    return tool


class _Writer(openai.ChoicesWriter):
    def __init__(self, head: Head, request: _Request) -> None:
        super().__init__(head, request, "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
        self._replies = request.n or 1
        self._vocabulary = head.vocabulary if request.logprobs else None
        self._custom_tools = {tool["custom"]["name"] for tool in request.tools or () if kind_of(tool) == "custom"}
        self._calls_sent, self._tokens_sent = Counter[int](), Counter[int]()

    def choice(self, index: int, answer: CompletionResult) -> dict[str, Any]:
        message = answer.reply.as_chat()
        if "tool_calls" in message:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(self._call, answer.reply.calls))
        logprobs = self._vocabulary and _logprobs(self._vocabulary, answer.generation, 0)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": openai.finish_reason(answer)}

    def opening(self, prompt_tokens: int) -> bytes:
        return self.chunks(*(_chunk(index, {"role": "assistant", "content": ""}) for index in range(self._replies)))

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        chunks = [_chunk(index, self._delta(index, part)) for part in parts]
        if self._vocabulary and (found := _logprobs(self._vocabulary, generation, self._tokens_sent[index]))["content"]:
            self._tokens_sent[index] += len(found["content"])
            chunks = chunks or [_chunk(index, {})]
            chunks[-1]["logprobs"] = found
        return self.chunks(*chunks)

    def keep_alive(self) -> bytes:
        """Qwen Code does not count a comment."""
        return self.chunks(_chunk(0, {}))

    def last_chunk(self, index: int, answer: CompletionResult) -> dict[str, Any]:
        return _chunk(index, {}, openai.finish_reason(answer))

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


def _logprobs(vocabulary: Vocabulary, generation: Generation, start: int) -> dict[str, Any]:
    def entry(logprob: float, token: int) -> dict[str, Any]:
        data = vocabulary.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = []
    for i in range(start, openai.visible_length(generation)):
        top = [entry(*pair) for pair in generation.alternatives[i]] if generation.alternatives else []
        sampled = {**entry(generation.logprobs[i], generation.ids[i]), "top_logprobs": top}
        content.append(msgspec.Raw(msgspec.json.encode(sampled)))  # As objects, it takes several times the memory.
    return {"content": content}
