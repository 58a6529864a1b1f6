"""A reply's text to its reasoning, text and tool calls, the same whether it comes whole or bit by bit."""

import ast
import json
import secrets
import string
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing.response_parser import ResponseParser, parse_response

from longrein.core.messages import Message, Part, Reasoning, Text, ToolCall
from longrein.tokenizer_alignment.formats import ResponseFormat

PROMPT_END = 256
"""How many characters of a prompt's end a parser needs."""


def new_call_id() -> str:
    """Nine letters and digits, since Mistral's templates take nothing else."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class ReplyParser:
    """Whitespace that only parts reasoning, text and calls from each other is dropped."""

    def __init__(
        self, format: ResponseFormat, prompt_end: str, tools: list[Any] | None, max_calls: int | None = None
    ) -> None:
        """With no `tools`, whatever looks like a call is text."""
        self.malformed = 0
        self.surplus = 0
        """Calls beyond `max_calls`, which are left out."""
        self._format = format
        self._tools = tools
        self._max_calls = max_calls
        prefix = prompt_end if format.anchor.search(prompt_end) else ""
        self._parser = ResponseParser(format.regions if tools else format.without_calls, prefix)
        self._written: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._spaces = {"reasoning": "", "text": ""}
        self._calls: list[ToolCall] = []
        self._parted = self._cut_short = False

    def feed(self, text: str) -> list[Part]:
        """The parts, or pieces of parts, that are now certain."""
        return self._parts(self._parser.feed(text)) if text else []

    def finish(self, *, cut_short: bool) -> list[Part]:
        self._cut_short = cut_short
        parts = self._parts(self._parser.finalize()[1])
        if (spaces := self._spaces["text"]) and not self._calls and (self._written["text"] or not self._parted):
            self._written["text"].append(spaces)
            parts.append(Text(spaces))
        return parts

    def message(self) -> Message:
        reasoning, text = ("".join(pieces) for pieces in self._written.values())
        parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
        return Message("assistant", (*parts, *([Text(text)] if text else []), *self._calls))

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            field = event["field"]
            if event["type"] == "region_chunk" and field != "section":
                parts += self._write(field, event["text"])
            elif event["type"] == "region_close" and field == "section":
                parts += self._read_section(*event["value"])
            elif event["type"] == "region_close" and field == "reasoning":
                self._parted = True
        return parts

    def _write(self, field: str, text: str) -> list[Part]:
        text = self._spaces[field] + text
        body = text.rstrip()
        self._spaces[field] = text[len(body) :]
        if not self._written[field] and (self._parted or field == "reasoning"):
            body = body.lstrip()
        if not body:
            return []
        self._written[field].append(body)
        return [Text(body) if field == "text" else Reasoning(body)]

    def _read_section(self, opening: str, body: str, closing: str) -> list[Part]:
        calls = self._calls_in(opening, body, closing)
        if not calls:
            self.malformed += 1
            return self._write("text", opening + body + closing)
        wanted = calls[: None if self._max_calls is None else self._max_calls - len(self._calls)]
        self.surplus += len(calls) - len(wanted)
        self._calls += wanted
        self._parted = True
        return list(wanted)

    def _calls_in(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        style, template = self._format.style, self._format.calls
        assert style is not None and template is not None
        if style.close is not None and not closing and (self._cut_short or not style.may_end_open):
            return []
        try:
            read = parse_response(
                opening + body + closing if style.whole else body, template, prefix="", tools=self._tools
            )
            values = [v for found in read.get("calls", []) for v in (found if isinstance(found, list) else [found])]
            return (
                [] if "".join(read.get("rest", [])).strip() else [_call(value, self._tools or []) for value in values]
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []


def _call(value: dict[str, Any], tools: list[Any]) -> ToolCall:
    function = value["function"] if isinstance(value.get("function"), dict) else value
    name = function["name"]
    keys = [key for key in ("arguments", "parameters", "args") if key in function]
    arguments = function[keys[0]]
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("A call needs a name and an object of arguments.")
    if function is not value:  # Its arguments were untyped text, which transformers has cast by the tool's schema.
        _read_python_values(arguments, next((t["function"] for t in tools if t["function"]["name"] == name), {}))
    call = ToolCall(
        new_call_id(),
        name,
        json.dumps(arguments, ensure_ascii=False, allow_nan=False),
        str(value.get("id") or "") or None,
    )
    f"{call.name}{call.arguments}{call.sampled_id}".encode()  # A lone surrogate is not text.
    return call


def _read_python_values(arguments: dict[str, Any], tool: dict[str, Any]) -> None:
    """Some templates print lists and objects as Python does, so their models write them that way."""
    for key, value in arguments.items():
        with suppress(ValueError, SyntaxError, LookupError, TypeError):
            wanted = {"array": list, "object": dict}[tool["parameters"]["properties"][key]["type"]]
            if isinstance(value, str) and isinstance(read := ast.literal_eval(value.strip()), wanted):
                arguments[key] = read
