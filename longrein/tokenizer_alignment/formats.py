"""A model's response format: the styles of `formats.toml`, or its own response template, for transformers' parser."""

import functools
import tomllib
from importlib.resources import files
from typing import Any, Self

import msgspec
import regex
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from longrein.core.errors import LongreinError

_Field = dict[str, Any]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_AS_TEXT = {"content": "text", "content_args": {"strip": False}, "repeats": True}


class ReasoningStyle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    sign: str
    close: str
    open: str | None = None
    open_pattern: str | None = None
    skip: str | None = None
    answer: str = ""


class CallStyle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    open: str
    call: _Field
    close: str | None = None
    may_end_open: bool = False
    whole: bool = False
    stop: str | None = None
    id: str | None = None


class Styles(msgspec.Struct, frozen=True):
    reasoning: list[ReasoningStyle]
    calls: list[CallStyle]


@functools.cache
def built_in_styles() -> Styles:
    return msgspec.convert(tomllib.loads(files(__package__).joinpath("formats.toml").read_text("utf-8")), Styles)


class ResponseFormat:
    """Parsing has two passes, so that a call which does not parse can still be given as the text that it is.

    `regions` parts a reply into reasoning, text and call sections, all as they were written. `calls` reads a section.
    """

    def __init__(
        self, anchor: str, text_fields: dict[str, _Field], reasoning: ReasoningStyle | None, style: CallStyle | None
    ) -> None:
        self.reasoning = reasoning
        self.style = style
        self.anchor = regex.compile(anchor, regex.DOTALL)
        """Where, in the end of a prompt, the reply has already begun."""
        fields = {name: field | _AS_TEXT | {"transform": "{content}"} for name, field in text_fields.items()}
        self.without_calls = self.regions = _template(anchor, fields)
        self.calls: ResponseTemplate | None = None
        if style is not None:
            # The empty group gives `closing` a value in a section that is never closed.
            section = {
                "open_pattern": f"(?P<opening>{style.open})(?P<closing>)",
                "transform": ["{opening}", "{content}", "{closing}"],
            }
            if style.close is not None:
                section["close_pattern"] = f"(?P<closing>{style.close})"
            self.regions = _template(anchor, fields | {"section": section | _AS_TEXT})
            self.calls = _template(anchor, {"calls": style.call | {"repeats": True}, "rest": _AS_TEXT})

    @classmethod
    def of_styles(cls, reasoning: ReasoningStyle | None, style: CallStyle | None) -> Self:
        anchor, fields = r"\Z", {"text": _Field()}
        if reasoning is not None:
            opening = reasoning.open_pattern
            if reasoning.open is not None:
                tag = regex.escape(reasoning.open)
                anchor, opening = rf"(?={tag}\s*\Z)|(?<!{tag}\s*)\Z", rf"\A\s*{tag}"
            fields["reasoning"] = {"open_pattern": opening, "close": reasoning.close}
            fields["text"] |= {"close_pattern": reasoning.skip} if reasoning.skip else {}
        return cls(anchor, fields, reasoning, style)

    @classmethod
    def of_template(cls, spec: dict[str, Any], reasoning: ReasoningStyle | None) -> Self:
        """From the `response_template` in a model's tokenizer config."""
        try:
            loaded = load_response_template(spec)
        except ValueError as error:
            raise LongreinError(f"The model's response_template is not valid: {error}") from error
        names = {"content": "text"} | dict.fromkeys(_REASONING_FIELDS, "reasoning")
        fields = {names[name]: _delimiters(field) for name, field in spec["fields"].items() if name in names}
        style = None
        if (calls := loaded.fields.get("tool_calls")) and calls.open_re is not None:
            # Its close may be the token that ends the turn, which the parser never sees.
            field, close = spec["fields"]["tool_calls"], calls.close_re and calls.close_re.pattern
            style = CallStyle("its own", calls.open_re.pattern, field, close, may_end_open=True, whole=True)
        return cls(loaded.start_anchor_re.pattern, {"text": {}} | fields, reasoning, style)

    def to_answer(self, prompt_end: str) -> str:
        """What takes a reply from the end of its prompt straight to its text."""
        if (style := self.reasoning) is None:
            return ""
        return (style.close if style.open and prompt_end.rstrip().endswith(style.open) else "") + style.answer


def _delimiters(field: _Field) -> _Field:
    return {key: value for key, value in field.items() if key in ("open", "open_pattern", "close", "close_pattern")}


def _template(anchor: str, fields: dict[str, _Field]) -> ResponseTemplate:
    return load_response_template({"start_anchor_pattern": anchor, "fields": fields})


PLAIN = ResponseFormat.of_styles(None, None)
