"""A model's response format: the styles of `formats.toml`, or those of its own response template."""

import functools
import re
import tomllib
from importlib.resources import files
from typing import Any, Literal, Self

import msgspec
import regex

from longrein.types.errors import LongreinError

Marker = Literal["reasoning", "text", "calls", "skip", "close"]
Watched = list[tuple[Marker, regex.Pattern[str]]]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ReasoningStyle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`formats.toml` describes the fields."""

    name: str
    sign: str
    close: str
    open: str | None = None
    open_pattern: str | None = None
    skip: str | None = None
    wrapper: tuple[str, str] | None = None
    answer: str = ""


class Tags(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Patterns for what stands before and after the value of one argument."""

    open: str
    close: str


class CallStyle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`formats.toml` describes the fields."""

    name: str
    open: str
    close: str | None = None
    may_end_open: bool = False
    whole: bool = False
    unmarked: str | None = None
    skip: str | None = None
    between: str = r"\s*"
    head: str | None = None
    arguments: Literal["json", "tags", "elements", "gemma", "python"] = "json"
    tags: tuple[Tags, ...] = ()
    verbatim_quote: str | None = None
    tail: str = ""
    stop: str | None = None
    id: str | None = None
    own_field: dict[str, Any] | None = None
    """The field of a model's own response template that reads its calls, in place of `head`, `arguments` and `tail`."""


class Styles(msgspec.Struct, frozen=True):
    reasoning: list[ReasoningStyle]
    calls: list[CallStyle]


@functools.cache
def built_in_styles() -> Styles:
    return msgspec.convert(tomllib.loads(files(__package__).joinpath("formats.toml").read_text("utf-8")), Styles)


@functools.cache
def compiled(pattern: str) -> regex.Pattern[str]:
    """Only for the patterns of formats, which are few."""
    return regex.compile(pattern, regex.DOTALL)


class TextLayout(msgspec.Struct, frozen=True):
    """Patterns that part reasoning from text."""

    anchor: str = r"\Z"
    """Where, in the end of a prompt, the reply has already begun."""
    open: str | None = None
    close: str | None = None
    skip: str | None = None
    text_open: str | None = None
    text_close: str | None = None
    marks_text: bool = False
    """Whether only what lies between those two is text, and the rest is markup."""

    @classmethod
    def of_style(cls, style: ReasoningStyle | None) -> Self:
        if style is None:
            return cls()
        close = regex.escape(style.close)
        if style.open is None:
            return cls(open=style.open_pattern, close=close, skip=style.skip)
        tag = regex.escape(style.open)
        # A model that chooses not to reason may say so with the closing tag alone.
        skip = "|".join(filter(None, [rf"\A\s*{close}\s*", style.skip]))
        anchor = rf"(?={tag}\s*\Z)|(?<!{tag}\s*)\Z"
        text_open, text_close = style.wrapper or (None, None)
        return cls(anchor, rf"\A\s*{tag}", close, skip, text_open, text_close)


class ResponseFormat:
    def __init__(
        self,
        reasoning: ReasoningStyle | None,
        style: CallStyle | None,
        controls: re.Pattern[str],
        layout: TextLayout | None = None,
        printed_types: frozenset[type] = frozenset(),
    ) -> None:
        """`layout` is that of the model's own response template, if it has one."""
        self.reasoning = reasoning
        self.style = style
        self.controls = controls
        """Matches the model's control tokens."""
        self.printed_types = printed_types
        """The types of argument that the template prints as Python does, and not as JSON."""
        layout = layout or TextLayout.of_style(reasoning)
        self.anchor = compiled(layout.anchor)
        skip = "|".join(filter(None, [layout.skip, style.skip if style else None]))
        skip = skip and rf"(?:{skip})(?<!\G)"  # An empty match would be found for ever.
        self.marks_text = layout.marks_text
        self.between_parts = _watched(reasoning=layout.open, text=layout.text_open, skip=skip)
        self.in_marked_text = _watched(close=layout.text_close)
        self.in_reasoning = _watched(close=layout.close)
        self.call_opening = _watched(calls=style and style.open)
        self.in_calls = _watched(close=style and style.close)

    def to_answer(self, prompt_end: str) -> str:
        """What takes a reply from the end of its prompt straight to its text."""
        if (style := self.reasoning) is None:
            return ""
        return (style.close if style.open and prompt_end.rstrip().endswith(style.open) else "") + style.answer


def read_response_template(spec: dict[str, Any]) -> tuple[TextLayout, CallStyle | None]:
    """From the `response_template` in a model's tokenizer config."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        loaded = load_response_template(spec)
    except ValueError as error:
        raise LongreinError(f"The model's response_template is not valid: {error}") from error

    def delimiters(*names: str) -> list[str | None]:
        field = next((loaded.fields[name] for name in names if name in loaded.fields), None)
        return [pattern and pattern.pattern for pattern in (field.open_re, field.close_re)] if field else [None, None]

    opening, closing = delimiters(*_REASONING_FIELDS)
    text_open, text_close = delimiters("content")
    skip = None if text_open else text_close
    layout = TextLayout(loaded.start_anchor_re.pattern, opening, closing, skip, text_open, text_close, bool(text_open))
    opening, closing = delimiters("tool_calls")
    if opening is None:
        return layout, None
    # Its close may be the token that ends the turn, which the parser never sees.
    field = spec["fields"]["tool_calls"]
    return layout, CallStyle("its own", opening, closing, may_end_open=True, whole=True, own_field=field)


def _watched(**patterns: Any) -> Watched:
    return [(marker, compiled(pattern)) for marker, pattern in patterns.items() if pattern]  # type: ignore[misc]


PLAIN = ResponseFormat(None, None, re.compile("(?!)"))
