"""A reply to its reasoning, text and tool calls, the same whether it comes whole or bit by bit."""

from functools import cached_property
from typing import Literal

import regex

from longrein.tokenizer_alignment.call_reader import CallReader, nesting
from longrein.tokenizer_alignment.formats import Marker, MarkerPatterns, ResponseFormat, compiled
from longrein.tokenizer_alignment.vocabulary import LEAD, unescape
from longrein.types.messages import FunctionTool, Message, Part, Reasoning, Text, ToolCall

PROMPT_END = 256
"""How many characters of a prompt's end a parser needs."""
MAX_QUOTED_CLOSINGS = 256
"""How often in one reply a closing tag may turn out to be part of a value. Each time, a section is read again."""
_LOOK_BEHIND = 32
_SLICE = regex.compile(f".{{1,512}}(?:(?<={LEAD}).)?", regex.DOTALL)
"""Each marker makes us search all the text that has come, so a long one is read in slices. None ends inside a mark."""

ReplyRegion = Literal["between", "text", "reasoning", "calls"]
"""In most formats, all that lies between reasoning and calls is text, and "text" is never opened."""


class ReplyParser:
    """An incremental parser of one reply.

    It takes text from a `Detokenizer`, in which a control token's text stands only for that token itself. It is in one
    region of the reply at a time, and moves to another at each marker of the format. Reasoning and text are passed on
    as they come. A section of calls is held until it closes, and becomes text if it is malformed.

    Whitespace that only parts reasoning, text and calls from each other is dropped.
    """

    def __init__(
        self, format: ResponseFormat, prompt_end: str, tools: list[FunctionTool] | None, max_calls: int | None = None
    ) -> None:
        """Start after a prompt that ends with `prompt_end`. With no `tools`, whatever looks like a call is text."""
        self.malformed_calls = 0
        """The number of sections that looked like calls and did not parse."""
        self.surplus_calls = 0
        """The number of calls beyond `max_calls`, which are left out."""
        self._region: ReplyRegion = "between"
        self._format = format
        self._tools = tools or []
        self._max_calls = max_calls
        self._call_opening = format.call_opening if tools else []
        self._buffer = ""
        self._at = 0
        self._written: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._spaces = {"reasoning": "", "text": ""}
        """White space at the end of what was read, which is passed on only if more of the same field follows."""
        self._calls: list[ToolCall] = []
        self._has_markup_before_text = False
        """Whether reasoning has closed or a call has come, so that white space before the text only parts the two."""
        self._cut_short = False
        self._held: list[str] = []
        """A section of calls that is still open, or reasoning from the opening of a call on."""
        self._earlier_end = 0
        """Where in `_held` the section ends, if no later closing tag does better."""
        self._earlier_calls: list[ToolCall] = []
        """The calls that the section has if it ends there."""
        self._quoted_closings = 0
        anchors = list(format.anchor.finditer(prompt_end))
        if anchors:  # The prompt has begun the reply, as with `<think>`.
            self.feed(prompt_end[anchors[-1].end() :])
            self._written = {"reasoning": [], "text": []}

    @property
    def is_in_reasoning(self) -> bool:
        """Whether the text so far ends inside reasoning."""
        return self._region == "reasoning"

    @property
    def is_in_call(self) -> bool:
        """Whether the text so far ends inside a section of calls."""
        return self._region == "calls"

    def feed(self, text: str) -> list[Part]:
        """Take more text, and return the parts, or pieces of parts, that are now certain."""
        parts: list[Part] = []
        for piece in _SLICE.findall(text):
            # The end of what has been read is kept, for patterns that look behind or match only at the reply's start.
            dropped = max(self._at - _LOOK_BEHIND, 0)
            self._buffer = self._buffer[dropped:] + piece
            self._at -= dropped
            parts += self._read(final=False)
        return parts

    def finish(self, *, cut_short: bool) -> list[Part]:
        """Return the rest of the parts. `cut_short` says that the model did not end the reply itself."""
        self._cut_short = cut_short
        parts = self._read(final=True)
        while self._region == "calls":
            parts += self._end_open_section()
            parts += self._read(final=True)
        if self._held:
            parts += self._end_open_reasoning()
        spaces = self._spaces["text"]
        if spaces and not self._calls and (self._written["text"] or not self._has_markup_before_text):
            self._written["text"].append(spaces)
            parts.append(Text(spaces))
        return parts

    def message(self) -> Message:
        """Return all that has been parsed, as one message."""
        reasoning = Reasoning("".join(self._written["reasoning"]))
        text = Text("".join(self._written["text"]))
        return Message.assistant([reasoning, text, *self._calls])

    def _read(self, *, final: bool) -> list[Part]:
        parts: list[Part] = []
        while True:
            text, marker, markup = self._next(self._expected_markers(), final=final)
            if self._held:
                self._held.append(text)
            elif text and not (self._region == "between" and self._format.marks_text):
                parts += self._write("reasoning" if self.is_in_reasoning else "text", text)
            if marker is None:
                return parts
            parts += self._after_marker(marker, markup)

    def _expected_markers(self) -> MarkerPatterns:
        if self._region == "calls":
            return self._format.in_calls
        if self._region == "text":
            return self._format.in_marked_text
        if self._region == "between":
            return self._format.between_parts + self._call_opening
        if self._held:
            return self._format.in_reasoning
        return self._format.in_reasoning + self._call_opening

    def _next(self, markers: MarkerPatterns, *, final: bool) -> tuple[str, Marker | None, str]:
        """Take the text up to the next marker, that marker and its markup. Leave what more text could make into one."""
        buffer = self._buffer
        start = self._at
        undecided = len(buffer)
        matches: list[tuple[int, int, Marker]] = []
        for marker, pattern in markers:
            if match := pattern.search(buffer, start, partial=not final):
                if final or not (match.partial or match.end() == len(buffer)):
                    matches.append((match.start(), -match.end(), marker))
                else:
                    undecided = min(undecided, match.start())
        if matches:
            begin, negated_end, marker = min(matches)  # The first, and of those the longest.
            if final or begin < undecided:
                self._at = -negated_end
                return buffer[start:begin], marker, buffer[begin : self._at]
        self._at = undecided
        return buffer[start:undecided], None, ""

    def _after_marker(self, marker: Marker, markup: str) -> list[Part]:
        if marker == "reasoning" or marker == "text":
            self._region = marker
        elif marker == "calls":
            self._held = [markup]
            self._region = "reasoning" if self.is_in_reasoning else "calls"
        elif marker == "close" and self._region == "calls":
            return self._close_section(markup)
        elif marker == "close":
            self._has_markup_before_text = self._has_markup_before_text or self.is_in_reasoning
            self._region = "between"
            return self._write("reasoning", self._release())
        return []

    def _release(self) -> str:
        held = "".join(self._held)
        self._held = []
        self._earlier_end = 0
        self._earlier_calls = []
        return held

    def _write(self, field: str, marked: str) -> list[Part]:
        text = self._spaces[field] + unescape(marked)
        body = text.rstrip()
        self._spaces[field] = text[len(body) :]
        if not self._written[field] and (self._has_markup_before_text or field == "reasoning"):
            body = body.lstrip()
        if not body:
            return []
        self._written[field].append(body)
        return [Text(body) if field == "text" else Reasoning(body)]

    def _close_section(self, closing: str) -> list[Part]:
        style = self._format.call_style
        assert style is not None and style.close is not None
        body = "".join(self._held[1:])
        calls = self._calls_in(self._held[0], body, closing)
        self._held.append(closing)
        # A closing tag that is no token of its own may be part of a value, and then a later one ends the section.
        is_final = self._format.controls.search(closing) or self._quoted_closings >= MAX_QUOTED_CLOSINGS
        if is_final or (calls and nesting(style.open, style.close, body) <= 0):
            return self._end_section(calls)
        self._quoted_closings += 1
        if not self._earlier_end or (calls and not self._earlier_calls):
            self._earlier_end = len(self._held)
            self._earlier_calls = calls
        return []

    def _end_open_section(self) -> list[Part]:
        calls = self._calls_in(self._held[0], "".join(self._held[1:]), "")
        return self._end_section(calls)

    def _end_section(self, calls: list[ToolCall]) -> list[Part]:
        self._region = "between"
        if self._earlier_end and not calls:  # It did end there after all, and what follows is read again.
            self._buffer = " " + "".join(self._held[self._earlier_end :]) + self._buffer[self._at :]
            self._at = 1
            del self._held[self._earlier_end :]
            calls = self._earlier_calls
        section = self._release()
        if calls:
            return self._add_calls(calls)
        if not self._is_unmarked(section) or self._names_a_tool(section):
            self.malformed_calls += 1
        return self._write("text", section)

    def _end_open_reasoning(self) -> list[Part]:
        """Take the calls at the end of open reasoning as calls, since a model may go straight from one to the other."""
        held = self._release()
        if self._cut_short:
            return self._write("reasoning", held)
        [(_, opening)] = self._call_opening
        calls: list[ToolCall] = []
        calls_start = 0
        at = 0
        while match := opening.search(held, at):
            if held[at : match.start()].strip():
                calls = []
            if not calls:
                calls_start = match.start()
            closing = self._closing_after(held, match.end())
            end = closing.start() if closing else len(held)
            section_calls = self._calls_in(match[0], held[match.end() : end], closing[0] if closing else "")
            if section_calls:
                calls += section_calls
                at = closing.end() if closing else end
            else:
                calls = []
                at = match.start() + 1
                self._quoted_closings += 1
            if self._quoted_closings > MAX_QUOTED_CLOSINGS:
                break
        if not calls or held[at:].strip():
            self.malformed_calls += 1
            return self._write("reasoning", held)
        return self._write("reasoning", held[:calls_start]) + self._add_calls(calls)

    def _closing_after(self, text: str, start: int) -> regex.Match[str] | None:
        if not self._format.in_calls:
            return None
        [(_, closing)] = self._format.in_calls
        return closing.search(text, start)

    def _add_calls(self, calls: list[ToolCall]) -> list[Part]:
        wanted = calls if self._max_calls is None else calls[: self._max_calls - len(self._calls)]
        self.surplus_calls += len(calls) - len(wanted)
        self._calls += wanted
        self._has_markup_before_text = True
        return list(wanted)

    @cached_property
    def _reader(self) -> CallReader:
        return CallReader(self._format, self._tools)

    def _calls_in(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        style = self._format.call_style
        assert style is not None
        if style.close is not None and not closing and (self._cut_short or not style.may_end_open):
            return []
        calls = self._reader.read(opening, body, closing)
        # With no mark of a call, only its name tells it from an answer in JSON.
        if self._is_unmarked(opening) and not {call.name for call in calls} <= self._tool_names():
            return []
        return calls

    def _is_unmarked(self, section: str) -> bool:
        style = self._format.call_style
        return bool(style and style.unmarked and compiled(style.unmarked).match(section))

    def _names_a_tool(self, section: str) -> bool:
        return any(name in section[: len(name) + 40] for name in self._tool_names())

    def _tool_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self._tools}
