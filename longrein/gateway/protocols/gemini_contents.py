"""The `contents` and `systemInstruction` of Gemini's generateContent, as our messages."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, Literal

from longrein.gateway.protocols import parsing
from longrein.gateway.protocols.content import MEDIA, in_place_of, lines
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part, Reasoning, Text, ToolCall


class _GeminiMedia(WireObject, rename="camel", kw_only=True):
    inline_data: JsonObject | None = None
    file_data: JsonObject | None = None
    # These describe the media.
    audio_metadata: Unused = None
    document_metadata: Unused = None
    image_metadata: Unused = None
    media_processing: Unused = None
    media_resolution: Unused = None
    speech_metadata: Unused = None
    spreadsheet_metadata: Unused = None
    video_metadata: Unused = None

    def stand_in(self, at: str, *, in_result: bool) -> str | None:
        media = self.file_data if self.inline_data is None else self.inline_data
        if media is None:
            return None
        kind = str(media.get("mimeType")).partition("/")[0]
        place = f"{at}.{'fileData' if self.inline_data is None else 'inlineData'}"
        return in_place_of(kind if kind in MEDIA else "file", place, in_result=in_result)


class _GeminiFunctionCall(WireObject, rename="camel"):
    refused = ("partialArgs", "willContinue")
    name: str
    id: str | None = None
    args: Any = None


class _GeminiFunctionResponse(WireObject, rename="camel"):
    refused = ("willContinue",)
    name: str
    id: str | None = None
    response: Any = None
    parts: list[_GeminiMedia] = []
    scheduling: Unused = None


class _GeminiPart(_GeminiMedia, rename="camel"):
    refused = ("audioTranscription", "codeExecutionResult", "executableCode", "toolCall", "toolResponse")
    text: str | None = None
    thought: bool | None = None
    function_call: _GeminiFunctionCall | None = None
    function_response: _GeminiFunctionResponse | None = None
    part_metadata: Unused = None
    thought_signature: Unused = None


class GeminiContent(WireObject):
    """One of the `contents`: a turn of the user or of the model, or a chunk of one."""

    role: Literal["user", "model", "function", "tool", ""] | None = None
    parts: list[_GeminiPart] = []


class GeminiInstruction(WireObject):
    """The `systemInstruction`."""

    parts: list[_GeminiPart] = []
    role: Unused = None


class _UnansweredCalls:
    """The calls of the model's last turn that have had no result yet."""

    def __init__(self, calls: list[ToolCall]) -> None:
        self._left = dict(enumerate(calls))
        self._matching: defaultdict[tuple[str | None, str | None], deque[int]] = defaultdict(deque)
        for number, call in enumerate(calls):
            for key in itertools.product((call.id, None), (call.name, None)):
                self._matching[key].append(number)

    def take(self, result: _GeminiFunctionResponse) -> str:
        """Find the id of the call that a result answers: the first with its id, else with its name, else the first."""
        for key in itertools.product((result.id, None), (result.name, None)):
            while numbers := self._matching.get(key):
                if call := self._left.pop(numbers.popleft(), None):
                    return call.id
        return result.id or ""


def system_messages(instruction: GeminiInstruction) -> list[Message]:
    """Translate `systemInstruction` to one message, or to none if it is empty."""
    texts = []
    for index, part in enumerate(instruction.parts):
        at = f"systemInstruction.parts[{index}]"
        if part.function_call or part.function_response:
            raise _misplaced(at)
        texts += [part.text, part.stand_in(at, in_result=False)]
    return [Message.of_text("system", lines(texts))] if any(texts) else []


def read_contents(contents: list[GeminiContent]) -> Iterator[Message]:
    """Translate `contents`."""
    made_up_ids = (f"call{number:05}" for number in itertools.count())  # Ids are optional here.
    unanswered = _UnansweredCalls([])
    # Clients keep each chunk of a streamed reply as a content of its own, so the model's parts join with no gap.
    for is_model, run in itertools.groupby(enumerate(contents), lambda pair: pair[1].role == "model"):
        if is_model:
            parts = [part for index, content in run for part in _reply_parts(content, index, made_up_ids)]
            reply = Message.assistant(parts)
            unanswered = _UnansweredCalls(reply.calls)
            yield reply
        else:
            for index, content in run:
                after_result = index > 0 and any(part.function_response for part in contents[index - 1].parts)
                yield from _user_messages(content, index, unanswered, after_result=after_result)


def _reply_parts(content: GeminiContent, index: int, made_up_ids: Iterator[str]) -> Iterator[Part]:
    for number, part in enumerate(content.parts):
        at = f"contents[{index}].parts[{number}]"
        if part.function_response:
            raise _misplaced(at)
        part.stand_in(at, in_result=False)  # Raises if there is media.
        if part.text:
            yield Reasoning(part.text) if part.thought else Text(part.text)
        if call := part.function_call:
            yield ToolCall(call.id or next(made_up_ids), call.name, parsing.serialize(call.args or {}))


def _user_messages(
    content: GeminiContent, index: int, unanswered: _UnansweredCalls, *, after_result: bool
) -> Iterator[Message]:
    """Translate a user's content. Gemini CLI puts a tool's image beside its result, so it counts as part of that."""
    results: list[tuple[str, list[str | None]]] = []
    texts: list[str | None] = []
    for number, part in enumerate(content.parts):
        at = f"contents[{index}].parts[{number}]"
        if part.function_call:
            raise _misplaced(at)
        if result := part.function_response:
            results.append((unanswered.take(result), _result_texts(result, f"{at}.functionResponse")))
        if stand_in := part.stand_in(at, in_result=after_result or bool(results)):
            destination = results[-1][1] if results else texts
            destination.append(stand_in)
        texts.append(part.text)
    for call_id, result_texts in results:
        yield Message.of_text("tool", lines(result_texts), call_id=call_id)
    if any(texts) or not results:
        yield Message.of_text("user", lines(texts))


def _result_texts(result: _GeminiFunctionResponse, at: str) -> list[str | None]:
    match result.response:  # It has to be an object, so clients wrap their text.
        case {"output": str(text), **rest} | {"result": str(text), **rest} | {"content": str(text), **rest} if not rest:
            pass
        case other:
            text = "" if other is None else parsing.serialize(other)
    return [text, *(media.stand_in(f"{at}.parts[{i}]", in_result=True) for i, media in enumerate(result.parts))]


def _misplaced(at: str) -> RequestError:
    return RequestError(
        f"At `{at}`: a functionCall belongs to the model, and a functionResponse to the user.", param=at
    )
