"""Finds a model's response format by trial: replies that its own template writes must be parsed back as they were."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.formats import (
    CallStyle,
    ResponseFormat,
    TextLayout,
    built_in_styles,
    compiled,
    read_response_template,
)
from longrein.tokenizer_alignment.parser import PROMPT_END, ReplyParser
from longrein.tokenizer_alignment.probes import QUESTION, TEXT, THOUGHT, reply
from longrein.tokenizer_alignment.template import TemplateVariables
from longrein.tokenizer_alignment.template_traits import TemplateTraits
from longrein.tokenizer_alignment.vocabulary import Vocabulary, shared_length
from longrein.types.messages import FunctionTool, Message, ToolCall

_HALF_A_TAG = re.compile(r"[<\[][\w|\uff5c]*\Z")
_THINKING_ON = {"enable_thinking": True, "thinking": True}
"""Some templates write reasoning only with one of these."""
_AWKWARD_ARGUMENTS = {probes.KEY: f' {probes.VALUE}: it\'s "so",\n\\n', "-n&": "42", "probe_list": [{"a b": True}]}
"""Arguments that tell apart the styles which read a plain call alike."""
_AWKWARD_TOOL = probes.tool({probes.KEY: "string", "-n&": "string", "probe_list": "array"})
_VALUES_OF_EACH_TYPE = (True, None, [probes.VALUE], {"a": probes.VALUE})
"""One value of each type that Python and JSON print differently."""


class ProbeRenderer(Protocol):
    """A function that renders probe messages under a model's template, such as `ChatModel.try_render`."""

    def __call__(
        self, messages: list[Message], variables: TemplateVariables, *, add_generation_prompt: bool = True
    ) -> str:
        """Return the rendering, or "" if the template refuses the messages."""


@dataclass(frozen=True, kw_only=True)
class DetectedFormat:
    """A model's response format, and what it cannot be used for."""

    format: ResponseFormat
    """The format, which has no call style if calls cannot be read."""
    chat_problem: str | None
    """Why plain replies cannot be read, if they cannot."""
    calls_problem: str | None
    """Why tool calls cannot be read, if they cannot."""


@dataclass(frozen=True, kw_only=True)
class _RenderedReply:
    """One way in which a template writes a reply."""

    text: str
    prompts: tuple[str, str]
    """The generation prompt, and the text before the reply. They differ where only one opens the reasoning."""


class FormatDetector:
    """The trials of candidate formats on one model."""

    def __init__(self, render: ProbeRenderer, vocabulary: Vocabulary, stop_ids: set[int]) -> None:
        self._render = render
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._rendered_replies: dict[tuple[Message, str], list[_RenderedReply]] = {}

    def detect(self, source: str, response_template: dict[str, Any] | None, traits: TemplateTraits) -> DetectedFormat:
        """Choose the format for a template's source. The model's `response_template` is tried first."""
        reasoning = next((style for style in built_in_styles().reasoning if style.sign in source), None)
        layout: TextLayout | None = None
        declared_style: CallStyle | None = None
        if response_template is not None:
            layout, declared_style = read_response_template(response_template)
        printed_types = self._printed_types() if traits.arguments else frozenset()

        def format_with(call_style: CallStyle | None) -> ResponseFormat:
            return ResponseFormat(
                reasoning=reasoning,
                call_style=call_style,
                controls=self._vocabulary.control_pattern,
                layout=layout,
                printed_types=printed_types,
            )

        chosen: ResponseFormat | None = None
        calls_problem = None
        if traits.arguments:
            styles = [style for style in (declared_style, *built_in_styles().calls) if style]
            chosen, calls_problem = self._choose([format_with(style) for style in styles if self._is_opened(style)])
        elif declared_style:  # Only a response template can say how such a model writes calls.
            chosen = format_with(declared_style)
        elif traits.call_error:
            calls_problem = f"this model's chat template fails on a tool call ({traits.call_error})"
        else:
            calls_problem = "this model's chat template has no tool calls"
        chosen = chosen or format_with(None)
        chat_problem = self._first_problem(chosen, [reply(TEXT), reply(THOUGHT, TEXT)], None)
        return DetectedFormat(format=chosen, chat_problem=chat_problem, calls_problem=calls_problem)

    def _choose(self, candidates: list[ResponseFormat]) -> tuple[ResponseFormat | None, str | None]:
        """Return the first format that reads awkward arguments, else the first that reads plain ones, else why none."""
        reading_plain_calls = []
        problems = []
        for candidate in candidates:
            plain_call = _call(candidate.call_style, {probes.KEY: probes.VALUE})
            problem = self._first_problem(candidate, [reply(plain_call), reply(THOUGHT, plain_call)], probes.TOOLS)
            if problem:
                problems.append(problem)
                continue
            awkward_call = _call(candidate.call_style, _AWKWARD_ARGUMENTS)
            if not self._first_problem(candidate, [reply(awkward_call)], [_AWKWARD_TOOL]):
                return candidate, None
            reading_plain_calls.append(candidate)
        if reading_plain_calls:
            return reading_plain_calls[0], None
        if problems:
            return None, problems[0]
        renderings = self._renderings(reply(probes.call()), {"tools": probes.TOOLS})
        example = f", such as {renderings[0].text[:200]!r}" if renderings else ""
        return None, f"this model's chat template writes calls that Longrein cannot read{example}"

    def _is_opened(self, style: CallStyle) -> bool:
        """Check that the template writes the style's opening for a call."""
        renderings = self._renderings(reply(probes.call()), {"tools": probes.TOOLS})
        return any(compiled(style.open).search(rendering.text) for rendering in renderings)

    def _printed_types(self) -> frozenset[type]:
        """Find the types of argument that the template prints as Python does, and not as JSON."""
        printed_types = set()
        for value in _VALUES_OF_EACH_TYPE:
            messages = [QUESTION, reply(_call(None, {probes.KEY: value}))]
            rendered = self._render(messages, {"tools": probes.TOOLS}, add_generation_prompt=False)
            if repr(value) in rendered.rpartition(probes.KEY)[2]:
                printed_types.add(type(value))
        return frozenset(printed_types)

    def _first_problem(
        self, format: ResponseFormat, replies: list[Message], tools: list[FunctionTool] | None
    ) -> str | None:
        """Say what goes wrong with the first of some replies that is not parsed back."""
        for message in replies:
            settings = [{}, _THINKING_ON] if message.reasoning else [{}]
            for variables in settings:
                problems = list(self._problems(format, message, {**variables, "tools": tools}))
                if problems and all(problems):
                    return problems[0]
        return None

    def _problems(self, format: ResponseFormat, message: Message, variables: TemplateVariables) -> Iterator[str | None]:
        """Yield the problem with each way in which the template writes a reply, until one has none."""
        decode = self._vocabulary.decode
        stop_ids = set(self._stop_ids)
        if format.call_style and format.call_style.stop in self._vocabulary.controls:
            stop_ids.add(self._vocabulary.controls[str(format.call_style.stop)])
        for rendering in self._renderings(message, variables):
            ids = self._vocabulary.encode(rendering.text).tolist()
            if _ending_of(message) not in decode(ids):
                continue  # A toy vocabulary cannot encode it, so the trial would show nothing.
            end = next((index for index, token in enumerate(ids) if token in stop_ids), len(ids))
            for prompt in rendering.prompts:
                parsed = self._parse(format, prompt, ids[:end], variables["tools"])
                if _meaning(parsed) == _meaning(message):
                    yield None
                    return
            cause = f"would be read as {_described(parsed)}"
            if end < len(ids) and _ending_of(message) in decode(ids[end:]):
                cause = f"would end early, at the stop token {decode(ids[end : end + 1])}"
            yield f"a reply that this model's chat template writes as {rendering.text[:200]!r} {cause}"

    def _parse(self, format: ResponseFormat, prompt: str, ids: list[int], tools: list[FunctionTool] | None) -> Message:
        parser = ReplyParser(format, prompt[-PROMPT_END:], tools)
        parser.feed(Detokenizer(self._vocabulary).finish(ids))
        parser.finish(cut_short=False)
        return parser.message()

    def _renderings(self, message: Message, variables: TemplateVariables) -> list[_RenderedReply]:
        """Render a reply as the last turn and as an earlier one, and keep the renderings that show all of it."""
        key = (message, json.dumps(variables))
        if key in self._rendered_replies:
            return self._rendered_replies[key]
        prompt = self._render([QUESTION], variables)
        next_message = Message.of_text("user", "next")
        if message.calls:
            next_message = replace(probes.RESULT, call_id=message.calls[0].id)
        renderings = []
        for messages in ([QUESTION, message], [QUESTION, message, next_message]):
            answered = self._render(messages, variables, add_generation_prompt=False)
            text = text_from_reply_on(prompt, answered)
            if prompt and message.reasoning in text and _ending_of(message) in text:
                renderings.append(_RenderedReply(text=text, prompts=(prompt, answered.removesuffix(text))))
        self._rendered_replies[key] = renderings
        return renderings


def text_from_reply_on(prompt: str, answered: str) -> str:
    """Cut a rendered conversation at the start of a reply, given the prompt that asked for that reply."""
    start = shared_length(prompt, answered)
    if start < len(prompt):
        # Where a generation prompt has more than the rendered turn does, the two may still share the start of a tag.
        start = len(_HALF_A_TAG.sub("", prompt[:start]))
    return answered[start:]


def _call(style: CallStyle | None, arguments: dict[str, Any]) -> ToolCall:
    call_id = style.id.format(name=probes.NAME) if style and style.id else probes.CALL_ID
    return ToolCall(call_id, probes.NAME, json.dumps(arguments))


def _ending_of(message: Message) -> str:
    """Return text from the last part of a probe reply, which shows that a rendering has all of it."""
    return probes.VALUE if message.calls else message.text


def _meaning(message: Message) -> dict[str, Any]:
    """Return a reply's parts, without call ids or the white space around text."""
    return {
        "the reasoning": message.reasoning.strip(),
        "the text": message.text.strip(),
        "the calls": [(call.name, json.loads(call.arguments)) for call in message.calls],
    }


def _described(message: Message) -> str:
    return " and ".join(f"{name} {part!r:.200}" for name, part in _meaning(message).items() if part) or "nothing"
