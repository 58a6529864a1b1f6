"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

import msgspec
import xxhash
from msgspec import Meta

from longrein.core.errors import RequestError
from longrein.core.messages import Message, Part, Reasoning, Role, Text, ToolCall
from longrein.engines.client import Generation
from longrein.gateway.asks import Answer, Ask, CallChoice
from longrein.gateway.protocols import asking, openai
from longrein.gateway.protocols.protocol import Head
from longrein.gateway.wire import MAX_MESSAGES, decode, decode_request, json_text
from longrein.tokenizer_alignment.vocabulary import Vocabulary

error_body = openai.error_body
_known = WeakValueDictionary[bytes, Message]()
"""The messages that open episodes hold, by a hash of their JSON. Each request repeats them, and they are read once."""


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


class _Request(openai.CompletionFields, kw_only=True):
    messages: Annotated[list[msgspec.Raw], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: CallChoice | _NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    max_completion_tokens: asking.Count | None = None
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
        asking.refuse(
            audio=self.audio,
            modalities=set(self.modalities or ()) - {"text"},
            functions=self.functions,
            web_search_options=self.web_search_options is not None,
            continue_final_message=self.continue_final_message,
        )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        for index, tool in enumerate(self.tools or ()):
            if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
                raise RequestError(
                    f"tools[{index}] is not a function with a name, and only those can be called.", param="tools"
                )
        choice = self.tool_choice
        return asking.conversation_ask(
            _messages(self.messages),
            self.tools or (),
            asking.reasoning_settings(self.reasoning_effort) | (self.chat_template_kwargs or {}),
            self.sampling(self.max_completion_tokens or self.max_tokens, self._schema()),
            calls=choice if isinstance(choice, str) else "auto",
            forced_tool=choice.function.name if isinstance(choice, _NamedChoice) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            replies=self.n or 1,
            alternatives=self.top_logprobs or 0,
        )

    def writer(self, head: Head) -> "_Writer":
        return _Writer(head, self)

    def _schema(self) -> str | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return asking.ANY_OBJECT
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema.", param="response_format")
        return json_text(wanted.json_schema.schema)


def read(body: bytes, address: Mapping[str, str]) -> _Request:
    return decode_request(body, _Request)


class _Writer(openai.ChoicesWriter):
    def __init__(self, head: Head, request: _Request) -> None:
        super().__init__(head, request, "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
        self._replies = request.n or 1
        self._vocabulary = head.vocabulary if request.logprobs else None
        self._calls_sent, self._tokens_sent = Counter[int](), Counter[int]()

    def choice(self, index: int, answer: Answer) -> dict[str, Any]:
        message = answer.reply.as_chat()
        if "tool_calls" in message:
            message["content"] = message["content"] or None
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

    def last_chunk(self, index: int, answer: Answer) -> dict[str, Any]:
        return _chunk(index, {}, openai.finish_reason(answer))

    def _delta(self, index: int, part: Part) -> dict[str, Any]:
        if not isinstance(part, ToolCall):
            return {"content" if isinstance(part, Text) else "reasoning_content": part.text}
        self._calls_sent[index] += 1
        return {"tool_calls": [{"index": self._calls_sent[index] - 1, **part.as_chat()}]}


def _chunk(index: int, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "finish_reason": finish_reason}


def _logprobs(vocabulary: Vocabulary, generation: Generation, start: int) -> dict[str, Any]:
    def entry(logprob: float, token: int) -> dict[str, Any]:
        data = vocabulary.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = []
    for i in range(start, openai.visible_length(generation)):
        top = [entry(*pair) for pair in generation.alternatives[i]] if generation.alternatives else []
        content.append({**entry(generation.logprobs[i], generation.ids[i]), "top_logprobs": top})
    return {"content": content}


def _messages(spellings: list[msgspec.Raw]) -> list[Message]:
    keys = list(map(xxhash.xxh3_128_digest, spellings))
    messages: list[Any] = list(map(_known.get, keys))
    for index, message in enumerate(messages):
        if message is None:
            wire = decode(bytes(spellings[index]), _Message, at=f"messages[{index}]")
            messages[index] = _known[keys[index]] = _message(wire)
    return messages


def _message(wire: _Message) -> Message:
    if wire.function_call:
        asking.refuse(function_call=True)
    reasoning = wire.reasoning_content or wire.reasoning
    parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
    text = wire.content if isinstance(wire.content, str) else "".join(map(_text, wire.content or ()))
    if text := text or wire.refusal or "":
        parts.append(Text(text))
    for call in wire.tool_calls or ():
        arguments = call.function.arguments
        spelled = arguments if isinstance(arguments, str) else asking.spelled(arguments or {})
        parts.append(ToolCall(call.id or "", call.function.name, spelled))
    return Message(wire.role, tuple(parts), wire.tool_call_id, wire.name)


def _text(part: _ContentPart) -> str:
    if part.type not in ("text", "refusal"):
        asking.refuse_part(part.type)
    return part.text or part.refusal
