"""OpenAI's chat completions, translated to and from the one message type."""

import secrets
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from longrein.core.errors import RequestError
from longrein.core.messages import Conversation, Framing, Message, Part, Reasoning, Role, Text, ToolCall
from longrein.core.turns import Sampling, Turn
from longrein.gateway.calls import Gateway
from longrein.gateway.episodes import LiveEpisode
from longrein.gateway.wire import Reply


class _ContentPart(msgspec.Struct):
    type: str
    text: str = ""


class _Function(msgspec.Struct):
    name: str
    arguments: str = "{}"


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str = ""


class _Message(msgspec.Struct):
    role: Role
    content: str | list[_ContentPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None

    def conversation(self) -> Conversation:
        framing = Framing(msgspec.json.encode(self.tools or None).decode())
        return Conversation(tuple(map(_message, self.messages)), framing)

    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=self.top_p or 1.0,
            seed=self.seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
        )


async def complete(
    gateway: Gateway, episode: LiveEpisode, request: ChatRequest, conversation: Conversation, reply: Reply
) -> None:
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": gateway.name}

    def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    async def on_part(part: Part) -> None:
        assert isinstance(part, Text)
        await reply.events(chunk({"content": part.text}))

    async with gateway.call(episode, conversation, request.sampling()) as call:
        if not request.stream:
            turn = await gateway.answer(call)
            choice = {"index": 0, "message": turn.reply.as_chat(), "finish_reason": _finish_reason(turn)}
            await reply.json({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(turn)})
            return
        await reply.start_events()
        await reply.events(chunk({"role": "assistant", "content": ""}))
        turn = await gateway.answer(call, on_part)
        last = [chunk({}, _finish_reason(turn))]
        if request.stream_options and request.stream_options.include_usage:
            last.append({**chunk({}), "choices": [], "usage": _usage(turn)})
        await reply.events(*last, end=b"data: [DONE]\n\n")


def _message(wire: _Message) -> Message:
    parts: list[Part] = [Reasoning(wire.reasoning_content)] if wire.reasoning_content else []
    if text := wire.content if isinstance(wire.content, str) else "".join(map(_text, wire.content or ())):
        parts.append(Text(text))
    parts += [ToolCall(call.id, call.function.name, call.function.arguments) for call in wire.tool_calls or ()]
    return Message(wire.role, tuple(parts), wire.tool_call_id, wire.name)


def _text(part: _ContentPart) -> str:
    if part.type != "text":
        raise RequestError(f"This model takes only text, and a message has a {part.type!r} part.", param="messages")
    return part.text


def _finish_reason(turn: Turn) -> str:
    return "length" if turn.finish_reason == "length" else "stop"


def _usage(turn: Turn) -> dict[str, int]:
    return {
        "prompt_tokens": turn.prompt_length,
        "completion_tokens": len(turn.sampled),
        "total_tokens": turn.length,
    }
