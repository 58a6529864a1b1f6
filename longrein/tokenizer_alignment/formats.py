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
"""What a piece of markup does: open reasoning, text or calls, stand for nothing, or close what is open."""
MarkerPatterns = list[tuple[Marker, regex.Pattern[str]]]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ReasoningStyle(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One way in which models mark their reasoning. `formats.toml` describes the fields."""

    name: str
    sign: str
    close: str
    open: str | None = None
    open_pattern: str | None = None
    skip: str | None = None
    wrapper: tuple[str, str] | None = None
    answer: str = ""


class ArgumentTags(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Patterns for what stands before and after the value of one argument."""

    open: str
    close: str


class CallStyle(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One way in which models write tool calls. `formats.toml` describes the fields."""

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
    tags: tuple[ArgumentTags, ...] = ()
    verbatim_quote: str | None = None
    tail: str = ""
    stop: str | None = None
    id: str | None = None
    response_template_field: dict[str, Any] | None = None
    """The field of a model's own response template that reads its calls, in place of `head`, `arguments` and `tail`."""


class FormatStyles(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `formats.toml`."""

    reasoning: list[ReasoningStyle]
    calls: list[CallStyle]


@functools.cache
def built_in_styles() -> FormatStyles:
    """Read the styles of `formats.toml`."""
    source = files(__package__).joinpath("formats.toml").read_text("utf-8")
    return msgspec.convert(tomllib.loads(source), FormatStyles)


@functools.cache
def compiled(pattern: str) -> regex.Pattern[str]:
    """Compile a pattern of a format. The cache has no bound, since those are few."""
    return regex.compile(pattern, regex.DOTALL)


class TextLayout(msgspec.Struct, frozen=True, kw_only=True):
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
        """Derive the layout from a built-in reasoning style."""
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
        return cls(
            anchor=anchor, open=rf"\A\s*{tag}", close=close, skip=skip, text_open=text_open, text_close=text_close
        )


class ResponseFormat:
    """How one model writes a reply, as the markers that `ReplyParser` looks for in each region of it."""

    def __init__(
        self,
        *,
        reasoning: ReasoningStyle | None,
        call_style: CallStyle | None,
        controls: re.Pattern[str],
        layout: TextLayout | None = None,
        printed_types: frozenset[type] = frozenset(),
    ) -> None:
        """`layout` is that of the model's own response template, if it has one."""
        self.reasoning = reasoning
        self.call_style = call_style
        self.controls = controls
        """The pattern of the model's control tokens."""
        self.printed_types = printed_types
        """The types of argument that the template prints as Python does, and not as JSON."""
        layout = layout or TextLayout.of_style(reasoning)
        self.anchor = compiled(layout.anchor)
        self.marks_text = layout.marks_text
        skip = "|".join(filter(None, [layout.skip, call_style.skip if call_style else None]))
        if skip:
            skip = rf"(?:{skip})(?<!\G)"  # An empty match would be found for ever.
        self.between_parts = _markers({"reasoning": layout.open, "text": layout.text_open, "skip": skip})
        self.in_marked_text = _markers({"close": layout.text_close})
        self.in_reasoning = _markers({"close": layout.close})
        self.call_opening = _markers({"calls": call_style.open if call_style else None})
        self.in_calls = _markers({"close": call_style.close if call_style else None})

    def to_answer(self, prompt_end: str) -> str:
        """Return the markup that takes a reply from the end of its prompt straight to its text."""
        style = self.reasoning
        if style is None:
            return ""
        if style.open and prompt_end.rstrip().endswith(style.open):
            return style.close + style.answer
        return style.answer


def read_response_template(spec: dict[str, Any]) -> tuple[TextLayout, CallStyle | None]:
    """Read the `response_template` of a model's tokenizer config, as a layout and a call style if it has one."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        loaded = load_response_template(spec)
    except ValueError as error:
        raise LongreinError(f"The model's response_template is not valid: {error}") from error

    def delimiters(*field_names: str) -> tuple[str | None, str | None]:
        for name in field_names:
            if name in loaded.fields:
                opening = loaded.fields[name].open_re
                closing = loaded.fields[name].close_re
                return opening.pattern if opening else None, closing.pattern if closing else None
        return None, None

    reasoning_open, reasoning_close = delimiters(*_REASONING_FIELDS)
    text_open, text_close = delimiters("content")
    layout = TextLayout(
        anchor=loaded.start_anchor_re.pattern,
        open=reasoning_open,
        close=reasoning_close,
        skip=None if text_open else text_close,
        text_open=text_open,
        text_close=text_close,
        marks_text=bool(text_open),
    )
    calls_open, calls_close = delimiters("tool_calls")
    if calls_open is None:
        return layout, None
    call_style = CallStyle(
        name="its own",
        open=calls_open,
        close=calls_close,
        may_end_open=True,  # Its close may be the token that ends the turn, which the parser never sees.
        whole=True,
        response_template_field=spec["fields"]["tool_calls"],
    )
    return layout, call_style


def _markers(patterns: dict[Marker, str | None]) -> MarkerPatterns:
    return [(marker, compiled(pattern)) for marker, pattern in patterns.items() if pattern]


PLAIN = ResponseFormat(reasoning=None, call_style=None, controls=re.compile("(?!)"))
"""The format of a reply that is all text."""
