"""OpenAI's chat completions."""

from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from longrein.core.errors import RequestError
from longrein.core.messages import Conversation, Framing, Message, Part, Reasoning, Role, Text, ToolCall
from longrein.engines.client import Generation
from longrein.gateway.asks import Ask
from longrein.gateway.calls import Answer, Call, Gateway
from longrein.gateway.protocols import openai
from longrein.gateway.wire import MAX_MESSAGES, Reply, json_text
from longrein.tokenizer_alignment.vocabulary import Vocabulary


class _ContentPart(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: Role
    content: str | list[_ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: Any = None


class _NamedChoice(msgspec.Struct):
    type: Literal["function"]
    function: _Function


class _Schema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChatRequest(openai.CompletionFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    max_completion_tokens: openai.Count | None = None
    logprobs: bool | None = None
    top_logprobs: openai.Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    audio: Any = None
    modalities: list[str] | None = None
    functions: Any = None
    web_search_options: Any = None
    continue_final_message: Any = None

    def ask(self) -> Ask:
        openai.refuse(
            audio=self.audio,
            modalities=set(self.modalities or ()) - {"text"},
            functions=self.functions,
            web_search_options=self.web_search_options is not None,
            continue_final_message=self.continue_final_message,
        )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        settings = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        framing = Framing(json_text(self.tools or None), json_text(settings | (self.chat_template_kwargs or {})))
        sampling = replace(
            self.sampling(), max_tokens=self.max_completion_tokens or self.max_tokens, json_schema=self._schema()
        )
        calls, forced = self._choice()
        if calls == "required" and sampling.json_schema is not None:
            raise RequestError("A reply cannot be both a required call and a response_format.", param="tool_choice")
        return Ask(
            Conversation(tuple(map(_message, self.messages)), framing),
            sampling,
            replies=self.n or 1,
            calls=calls,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls is not False and forced is None,
            alternatives=self.top_logprobs or 0,
        )

    async def respond(self, gateway: Gateway, call: Call, reply: Reply) -> None:
        vocabulary = gateway.model.vocabulary if self.logprobs else None
        if not self.stream:
            answers = await gateway.answer(call)
            choices = [_choice(index, answer, vocabulary) for index, answer in enumerate(answers)]
            head = openai.envelope("chatcmpl", "chat.completion", gateway.name)
            return await reply.json({**head, "choices": choices, "usage": openai.usage(answers)})
        chunks = _Chunks(reply, openai.envelope("chatcmpl", "chat.completion.chunk", gateway.name), vocabulary)
        await reply.start_events()
        await reply.events(*(chunks.of(i, {"role": "assistant", "content": ""}) for i in range(call.ask.replies)))
        answers = await gateway.answer(call, chunks.send)
        last = [chunks.of(i, {}, finish_reason=openai.finish_reason(answer.turn)) for i, answer in enumerate(answers)]
        if self.wants_usage:
            last.append({**chunks.head, "choices": [], "usage": openai.usage(answers)})
        return await reply.events(*last, end=openai.DONE)

    def _choice(self) -> tuple[Literal["auto", "none", "required"], str | None]:
        names = []
        for index, tool in enumerate(self.tools or ()):
            if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
                raise RequestError(
                    f"tools[{index}] is not a function with a name, and only those can be called.", param="tools"
                )
            names.append(function["name"])
        if isinstance(self.tool_choice, _NamedChoice):
            if (name := self.tool_choice.function.name) not in names:
                raise RequestError(f"tool_choice names {name!r}, which is not in tools.", param="tool_choice")
            return "required", name
        if self.tool_choice == "required" and not names:
            raise RequestError("tool_choice is required, but there are no tools.", param="tool_choice")
        return self.tool_choice or "auto", None

    def _schema(self) -> str | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return '{"type":"object"}'
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema.", param="response_format")
        return json_text(wanted.json_schema.schema)


class _Chunks:
    def __init__(self, reply: Reply, head: dict[str, Any], vocabulary: Vocabulary | None) -> None:
        self.head = head
        self._reply = reply
        self._vocabulary = vocabulary
        self._calls_sent, self._tokens_sent = Counter[int](), Counter[int]()

    def of(self, index: int, delta: dict[str, Any], **fields: Any) -> dict[str, Any]:
        return {**self.head, "choices": [{"index": index, "delta": delta, "finish_reason": None, **fields}]}

    async def send(self, index: int, parts: list[Part], generation: Generation) -> None:
        chunks = [self.of(index, self._delta(index, part)) for part in parts]
        if self._vocabulary and (found := _logprobs(self._vocabulary, generation, self._tokens_sent[index]))["content"]:
            self._tokens_sent[index] += len(found["content"])
            chunks = chunks or [self.of(index, {})]
            chunks[-1]["choices"][0]["logprobs"] = found
        if chunks:
            await self._reply.events(*chunks)

    def _delta(self, index: int, part: Part) -> dict[str, Any]:
        if not isinstance(part, ToolCall):
            return {"content" if isinstance(part, Text) else "reasoning_content": part.text}
        self._calls_sent[index] += 1
        return {"tool_calls": [{"index": self._calls_sent[index] - 1, **part.as_chat()}]}


def _choice(index: int, answer: Answer, vocabulary: Vocabulary | None) -> dict[str, Any]:
    message = answer.turn.reply.as_chat()
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    logprobs = vocabulary and _logprobs(vocabulary, answer.generation, 0)
    return {
        "index": index,
        "message": message,
        "logprobs": logprobs,
        "finish_reason": openai.finish_reason(answer.turn),
    }


def _logprobs(vocabulary: Vocabulary, generation: Generation, start: int) -> dict[str, Any]:
    def entry(logprob: float, token: int) -> dict[str, Any]:
        data = vocabulary.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = []
    for i in range(start, openai.visible_length(generation)):
        top = [entry(*pair) for pair in generation.alternatives[i]] if generation.alternatives else []
        content.append({**entry(generation.logprobs[i], generation.ids[i]), "top_logprobs": top})
    return {"content": content}


def _message(wire: _Message) -> Message:
    if wire.function_call:
        openai.refuse(function_call=True)
    reasoning = wire.reasoning_content or wire.reasoning
    parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
    text = wire.content if isinstance(wire.content, str) else "".join(map(_text, wire.content or ()))
    if text := text or wire.refusal or "":
        parts.append(Text(text))
    for call in wire.tool_calls or ():
        arguments = call.function.arguments
        spelled = arguments if isinstance(arguments, str) else json_text(arguments or {})
        parts.append(ToolCall(call.id or "", call.function.name, spelled))
    return Message(wire.role, tuple(parts), wire.tool_call_id, wire.name)


def _text(part: _ContentPart) -> str:
    if part.type not in ("text", "refusal"):
        raise RequestError(f"This model takes only text, and a message has a {part.type!r} part.", param="messages")
    return part.text or part.refusal
