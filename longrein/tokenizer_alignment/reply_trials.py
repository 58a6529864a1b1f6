"""Finds a model's response format by trial: replies that its own template writes must come back as they were."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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
from longrein.tokenizer_alignment.probes import QUESTION, TEXT, THOUGHT
from longrein.tokenizer_alignment.template_traits import TemplateTraits
from longrein.tokenizer_alignment.vocabulary import Vocabulary, shared_length
from longrein.types.messages import Message, Part, ToolCall

Render = Callable[..., str]
"""Takes messages, `prompting` and template variables. Gives "" if the template refuses them."""

_HALF_A_TAG = re.compile(r"[<\[][\w|\uff5c]*\Z")
_THINKING = {"enable_thinking": True, "thinking": True}
"""Some templates write reasoning only with one of these."""
_AWKWARD = {probes.KEY: f' {probes.VALUE}: it\'s "so",\n\\n', "-n&": "42", "probe_list": [{"a b": True}]}
"""Arguments that tell apart the styles which read a plain call alike."""
_AWKWARD_TOOL = probes.tool({probes.KEY: "string", "-n&": "string", "probe_list": "array"})
_PRINTED_SAMPLES = (True, None, [probes.VALUE], {"a": probes.VALUE})


@dataclass(frozen=True)
class Verdict:
    format: ResponseFormat
    """It has no call style if calls cannot be read."""
    chat_problem: str | None
    calls_problem: str | None


class ReplyTrials:
    def __init__(self, render: Render, vocabulary: Vocabulary, stop_ids: set[int]) -> None:
        self._render = render
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._renderings: dict[tuple[Message, str], list[tuple[str, list[str]]]] = {}

    def verdict(self, source: str, response_template: dict[str, Any] | None, traits: TemplateTraits) -> Verdict:
        reasoning = next((style for style in built_in_styles().reasoning if style.sign in source), None)
        layout: TextLayout | None = None
        own_style: CallStyle | None = None
        if response_template is not None:
            layout, own_style = read_response_template(response_template)
        printed_types = self._printed_types() if traits.arguments else frozenset()

        def format_with(style: CallStyle | None) -> ResponseFormat:
            return ResponseFormat(reasoning, style, self._vocabulary.control_pattern, layout, printed_types)

        if traits.arguments:
            styles = [style for style in (own_style, *built_in_styles().calls) if style and self._is_opened(style)]
            chosen, calls_problem = self._choose(list(map(format_with, styles)))
        else:  # Only a response template can say how such a model writes calls.
            chosen = format_with(own_style) if own_style else None
            lack = f"fails on a tool call ({traits.call_error})" if traits.call_error else "has no tool calls"
            calls_problem = None if own_style else f"this model's chat template {lack}"
        chosen = chosen or format_with(None)
        return Verdict(chosen, self._problem(chosen, [(TEXT,), (THOUGHT, TEXT)], None), calls_problem)

    def _choose(self, formats: list[ResponseFormat]) -> tuple[ResponseFormat | None, str | None]:
        """The first that reads even awkward arguments, or else the first that reads plain ones, or else why none."""
        readers, problems = [], []
        for candidate in formats:
            call = _call(candidate.style, {probes.KEY: probes.VALUE})
            if problem := self._problem(candidate, [(call,), (THOUGHT, call)], probes.TOOLS):
                problems.append(problem)
            elif self._problem(candidate, [(_call(candidate.style, _AWKWARD),)], [_AWKWARD_TOOL]):
                readers.append(candidate)
            else:
                return candidate, None
        if readers:
            return readers[0], None
        turns = self._turns(probes.reply(probes.call()), {"tools": probes.TOOLS})
        example = f", such as {turns[0][0][:200]!r}" if turns else ""
        return None, next(iter(problems), f"this model's chat template writes calls that Longrein cannot read{example}")

    def _is_opened(self, style: CallStyle) -> bool:
        turns = self._turns(probes.reply(probes.call()), {"tools": probes.TOOLS})
        return any(compiled(style.open).search(written) for written, _ in turns)

    def _printed_types(self) -> frozenset[type]:
        replies = {type(v): (repr(v), probes.reply(_call(None, {probes.KEY: v}))) for v in _PRINTED_SAMPLES}
        return frozenset(
            kind
            for kind, (printed, reply) in replies.items()
            if printed in self._render([QUESTION, reply], False, tools=probes.TOOLS).rpartition(probes.KEY)[2]
        )

    def _problem(self, format: ResponseFormat, replies: list[tuple[Part, ...]], tools: list[Any] | None) -> str | None:
        """What goes wrong with the first of some replies that does not come back."""
        for parts in replies:
            reply = probes.reply(*parts)
            for variables in ({}, _THINKING) if reply.reasoning else ({},):
                problems = list(self._problems(format, reply, {**variables, "tools": tools}))
                if problems and all(problems):
                    return problems[0]
        return None

    def _problems(self, format: ResponseFormat, reply: Message, variables: dict[str, Any]) -> Iterator[str | None]:
        """One result for each way in which the template writes the reply. One that comes back is enough."""
        stop = format.style and format.style.stop and self._vocabulary.controls.get(format.style.stop)
        for written, prompts in self._turns(reply, variables):
            ids = self._vocabulary.encode(written).tolist()
            if _last_words(reply) not in self._vocabulary.decode(ids):
                continue  # A toy vocabulary cannot spell it, so the trial would show nothing.
            end = next((i for i, token in enumerate(ids) if token in self._stop_ids or token == stop), len(ids))
            for prompt in prompts:
                parser = ReplyParser(format, prompt[-PROMPT_END:], variables["tools"])
                parser.feed(Detokenizer(self._vocabulary).finish(ids[:end]))
                parser.finish(cut_short=False)
                if _meaning(parser.message()) == _meaning(reply):
                    yield None
                    return
            cause = f"would be read as {_described(parser.message())}"
            if end < len(ids) and _last_words(reply) in self._vocabulary.decode(ids[end:]):
                cause = f"would end early, at the stop token {self._vocabulary.decode(ids[end : end + 1])}"
            yield f"a reply that this model's chat template writes as {written[:200]!r} {cause}"

    def _turns(self, reply: Message, variables: dict[str, Any]) -> list[tuple[str, list[str]]]:
        """The reply as the last turn and as an earlier one, if all of it is shown, with the prompts it can follow.

        Those are the generation prompt and the text before the reply. They differ where only one opens the reasoning.
        """
        key = (reply, json.dumps(variables))
        if key not in self._renderings:
            asked = self._render([QUESTION], True, **variables)
            calls = reply.calls
            follower = replace(probes.RESULT, call_id=calls[0].id) if calls else probes.said("user", "next")
            self._renderings[key] = []
            for messages in ([QUESTION, reply], [QUESTION, reply, follower]):
                answered = self._render(messages, False, **variables)
                written = turn_in(asked, answered)
                if asked and reply.reasoning in written and _last_words(reply) in written:
                    self._renderings[key].append((written, [asked, answered.removesuffix(written)]))
        return self._renderings[key]


def turn_in(asked: str, answered: str) -> str:
    """What a rendering has from the start of a reply on, given the prompt that asked for that reply."""
    same = shared_length(asked, answered)
    # Where a generation prompt has more than the rendered turn does, the two may still share the start of a tag.
    return answered[same if same == len(asked) else len(_HALF_A_TAG.sub("", asked[:same])) :]


def _call(style: CallStyle | None, arguments: dict[str, Any]) -> ToolCall:
    call_id = style.id.format(name=probes.NAME) if style and style.id else probes.CALL_ID
    return ToolCall(call_id, probes.NAME, json.dumps(arguments))


def _last_words(reply: Message) -> str:
    return probes.VALUE if reply.calls else reply.text


def _meaning(message: Message) -> tuple[str, str, list[tuple[str, Any]]]:
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
    return message.reasoning.strip(), message.text.strip(), calls


def _described(message: Message) -> str:
    reasoning, text, calls = _meaning(message)
    parts = {"the reasoning": reasoning, "the text": text, "the calls": calls}
    return " and ".join(f"{name} {part!r:.200}" for name, part in parts.items() if part) or "nothing"
