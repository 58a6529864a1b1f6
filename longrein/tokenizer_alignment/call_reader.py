"""Reads the tool calls in one section of a reply, in the model's call style."""

import html
import json
import re
import secrets
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import regex

from longrein.tokenizer_alignment.casting import CandidateValues, ParameterSchema
from longrein.tokenizer_alignment.formats import ArgumentTags, ResponseFormat, compiled
from longrein.tokenizer_alignment.literals import TextCursor, candidate_values, parse_literal
from longrein.tokenizer_alignment.vocabulary import unescape
from longrein.types.messages import FunctionTool, ToolCall

KeyPredicate = Callable[[str], bool]
"""A function that says whether the tool that is called has an argument of some name."""

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_KEYWORD = r"""(?P<key>[^\s=,()'"][^\n=,()'"]*?)\s*=\s*(?=['"\[{\d-]|(?i:true|false|null|none)\b)"""
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def new_call_id() -> str:
    """Make an id of nine letters and digits, since Mistral's templates take nothing else."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def nesting(opening: str, closing: str, text: str) -> int:
    """Count how many more times a text opens a pair of tags than it closes one."""
    return len(compiled(opening).findall(text)) - len(compiled(closing).findall(text))


class CallReader:
    """A reader of the calls of one reply, which knows the schemas of the tools that were offered."""

    def __init__(self, format: ResponseFormat, tools: list[FunctionTool]) -> None:
        assert format.call_style is not None
        self._style = format.call_style
        self._printed_types = format.printed_types
        functions = [tool["function"] for tool in tools]
        self._schemas = {function["name"]: ParameterSchema(function.get("parameters")) for function in functions}
        self._end_of_call = rf"{self._style.tail}{self._style.between}(?:{self._style.head}|\Z)"

    def read(self, opening: str, body: str, closing: str) -> list[ToolCall]:
        """Return the calls of a section, or none unless all of it is well formed."""
        try:
            if self._style.response_template_field is not None:
                return self._read_by_response_template(opening + body + closing)
            cursor = TextCursor(opening + body if self._style.whole else body)
            calls = []
            while cursor.expect(compiled(self._style.between)).end() < len(cursor.text):
                calls += self._call(cursor) if self._style.head else _calls_of_json(cursor.json())
                cursor.expect(compiled(self._style.tail))
        except _UNREADABLE:
            return []
        return calls

    def _parameters(self, name: str) -> ParameterSchema:
        return self._schemas.get(name) or ParameterSchema({})

    def _call(self, cursor: TextCursor) -> list[ToolCall]:
        assert self._style.head is not None
        head = cursor.expect(compiled(self._style.head)).groupdict()
        name = unescape(head["name"])
        parameters = self._parameters(name)
        match self._style.arguments:
            case "json":
                arguments = cursor.json()
            case "gemma":
                arguments = cursor.literal(gemma=True)
            case "python":
                readers = [partial(self._keywords, cursor, is_key) for is_key in (parameters.admits, parameters.names)]
                arguments = _best_arguments(cursor, parameters, readers)
            case "tags":
                readers = [partial(self._tagged, cursor, tags, parameters.admits) for tags in self._style.tags]
                arguments = _best_arguments(cursor, parameters, readers)
            case "elements":
                arguments, _ = parameters.cast(dict(self._elements(cursor)))
        return [_tool_call(name, arguments, unescape(head.get("id") or ""))]

    def _tagged(self, cursor: TextCursor, tags: ArgumentTags, is_key: KeyPredicate) -> dict[str, Any]:
        arguments = {}
        opening = compiled(tags.open)
        ending = rf"(?:{tags.close})(?={tags.open}|{self._end_of_call})"
        while match := cursor.skip(opening):
            groups = match.groupdict()
            written = self._tagged_value(cursor, ending, is_key)
            if groups.get("cdata") is not None and (wrapped := _CDATA.fullmatch(written)):
                value = candidate_values(wrapped[1], None)
            elif groups.get("string") is not None:
                value = unescape(written)
            elif groups.get("typed") is not None:
                value = parse_literal(written)
            else:
                value = candidate_values(written, self._printed_types)
            arguments[_key(groups)] = value
        self._check_end(cursor)
        return arguments

    def _keywords(self, cursor: TextCursor, is_key: KeyPredicate) -> dict[str, Any]:
        arguments = dict(cursor.items(")", lambda: self._keyword_argument(cursor, is_key)))
        self._check_end(cursor)
        return arguments

    def _check_end(self, cursor: TextCursor) -> None:
        if not compiled(self._end_of_call).match(cursor.text, cursor.at):
            raise ValueError("Something else than an argument is in the call.")

    def _elements(self, cursor: TextCursor) -> list[tuple[str, Any]]:
        """Read tags that nest, where a list is a run of tags named `item`."""
        [tags] = self._style.tags
        members = []
        while match := cursor.skip(compiled(tags.open)):
            children = self._elements(cursor)
            if children:
                options: list[Any] = [dict(children)] if len(dict(children)) == len(children) else []
                if all(key == "item" for key, _ in children):
                    options.insert(0, [child for _, child in children])
                value = CandidateValues(options or [dict(children)])
                closing = cursor.expect(compiled(rf"\s*{tags.close}"))
            else:
                closing = cursor.expect(compiled(rf"(?P<text>.*?){tags.close}"))
                text = closing["text"]
                value = candidate_values(text, self._printed_types) if text else CandidateValues(["", [], {}, None])
            if closing["key"] != match["key"]:
                raise ValueError("A tag is closed by another's name.")
            members.append((unescape(match["key"]), value))
        return members

    def _keyword_argument(self, cursor: TextCursor, is_key: KeyPredicate) -> tuple[str, Any]:
        key = unescape(cursor.expect(compiled(_KEYWORD))["key"])
        quote = self._style.verbatim_quote
        if quote is None or not cursor.take(quote):
            return key, cursor.literal()
        ending = compiled(rf"{quote}(?=\s*,\s*{_KEYWORD}|\s*,?\s*\){self._end_of_call})")
        end = ending.search(cursor.text, cursor.at)
        if end is None or quote in cursor.text[cursor.at : end.start()]:
            end = self._likeliest(list(ending.finditer(cursor.text, cursor.at)), is_key)
        return key, unescape(cursor.up_to(end))

    def _tagged_value(self, cursor: TextCursor, ending: str, is_key: KeyPredicate) -> str:
        """Read a value, which has no escapes and may quote such tags. It ends where those that it opened are closed."""
        loosest = self._style.tags[-1]
        depth = 0
        counted = cursor.at
        passed = []
        for end in compiled(ending).finditer(cursor.text, cursor.at):
            depth += nesting(loosest.open, loosest.close, cursor.text[counted : end.start()])
            if depth <= 0:
                return cursor.up_to(end)
            counted = end.start()
            passed.append(end)
        return cursor.up_to(self._likeliest(passed, is_key))

    def _likeliest(self, ends: list[regex.Match[str]], is_key: KeyPredicate) -> regex.Match[str]:
        """Choose the first end of a value that is followed by an argument of this tool, an offered tool, or nothing."""
        if not ends:
            raise ValueError("A value is never closed.")
        return next((end for end in ends if self._is_expected(end.groupdict(), is_key)), ends[0])

    def _is_expected(self, following: dict[str, Any], is_key: KeyPredicate) -> bool:
        if following["key"] is not None:
            return is_key(_key(following))
        return following["name"] is None or following["name"] in self._schemas

    def _read_by_response_template(self, section: str) -> list[ToolCall]:
        from transformers.utils.chat_parsing.response_parser import parse_response

        field = self._style.response_template_field
        assert field is not None
        fields = {"calls": field | {"repeats": True}, "rest": {"repeats": True}}
        parsed = parse_response(section, {"start_anchor_pattern": r"\Z", "fields": fields}, prefix="")
        if "".join(parsed.get("rest", [])):
            return []
        parsed_calls = [call for one_or_more in parsed.get("calls", []) for call in _listed(one_or_more)]
        calls = _calls_of_json(_without_marks(parsed_calls))
        if field.get("content") in ("json", "python-call-list") or "value_parser_by" in field.get("content_args", {}):
            return calls
        return [self._cast(call) for call in calls]

    def _cast(self, call: ToolCall) -> ToolCall:
        written = json.loads(call.arguments)
        for key, value in written.items():
            if isinstance(value, str):
                written[key] = candidate_values(value, self._printed_types)
            else:  # A response template's own parser may have taken a string for a number already.
                written[key] = CandidateValues([value, json.dumps(value, ensure_ascii=False)])
        arguments, _ = self._parameters(call.name).cast(written)
        return _tool_call(call.name, arguments, call.sampled_id)


def _best_arguments(
    cursor: TextCursor, parameters: ParameterSchema, readers: Sequence[Callable[[], dict[str, Any]]]
) -> Any:
    """Read arguments in the way that best fits the schema, and of those the one that finds most that it names.

    A template's exact spacing can "fit" by taking a whole argument with other spacing for the end of the one before.
    """
    start = cursor.at
    results = []
    for reader in readers:
        cursor.at = start
        with suppress(ValueError):
            written = reader()
            arguments, broken = parameters.cast(written)
            named = sum(map(parameters.names, written))
            results.append(((broken, -named), cursor.at, arguments))
    _, end, arguments = min(results, key=lambda result: result[0])
    cursor.at = end
    return arguments


def _key(groups: dict[str, Any]) -> str:
    key = unescape(groups["key"])
    return key if groups.get("escaped") is None else html.unescape(key)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_marks(value: Any) -> Any:
    return json.loads(unescape(json.dumps(value, ensure_ascii=False)))


def _calls_of_json(value: Any) -> list[ToolCall]:
    """Read calls from one object that has a call's name and arguments, or from a list of them."""
    calls = []
    for call in _listed(value):
        function = call["function"] if isinstance(call.get("function"), dict) else call
        [name, *_] = [function[key] for key in _NAME_KEYS if key in function]
        [arguments, *_] = [function[key] for key in _ARGUMENT_KEYS if key in function]
        calls.append(_tool_call(name, arguments, call.get("id")))
    return calls


def _tool_call(name: Any, arguments: Any, sampled_id: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("A call needs a name and an object of arguments.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    f"{name}{text}{sampled_id}".encode()  # A lone surrogate is not text.
    return ToolCall(new_call_id(), name, text, str(sampled_id or "") or None)
