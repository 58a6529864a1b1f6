"""Values as models write them: in JSON, as Python prints them, in Gemma's notation, or as bare text.

The text that these functions take has marks in it (see `vocabulary`). The values that they return have none.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from longrein.tokenizer_alignment.casting import CandidateValues
from longrein.tokenizer_alignment.vocabulary import LEAD, unescape

_SPACE = re.compile(r"\s*")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SCALAR = r"-?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?|(?i:true|false|null|none)\b"
_SCALAR_PATTERN = re.compile(_SCALAR, re.ASCII)
_QUOTED = re.compile(r"""('''|\"\"\"|'|")((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[\\'\"bfnrt])")
_ESCAPED_LETTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_GEMMA_QUOTE = re.escape('<|"|>')
_GEMMA_STRING = re.compile(f"{_GEMMA_QUOTE}(.*?){_GEMMA_QUOTE}", re.DOTALL)
# A bare key may hold colons, so it ends at the first one that a value follows.
_GEMMA_KEY = re.compile(rf"""([^\n]*?)\s*(?=:\s*(?:{_GEMMA_QUOTE}|[\[{{"']|(?:{_SCALAR})\s*[,}}]))""")
_JSON = json.JSONDecoder()


class TextCursor:
    """A place in the text of a call. Each method that reads moves past what it read, or raises ValueError."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def skip(self, pattern: Any) -> Any:
        """Move past a match of the pattern, if one starts here, and return it."""
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def expect(self, pattern: Any) -> Any:
        """Move past a match of the pattern, which must start here, and return it."""
        if match := self.skip(pattern):
            return match
        raise ValueError(f"Expected {pattern.pattern} at character {self.at}.")

    def up_to(self, match: Any) -> str:
        """Move past a match that lies further on, and return the text before it."""
        start = self.at
        self.at = match.end()
        return self.text[start : match.start()]

    def take(self, character: str) -> bool:
        """Move past white space, and past the character if it comes next."""
        self.skip(_SPACE)
        if not self.text.startswith(character, self.at):
            return False
        self.at += 1
        return True

    def json(self) -> Any:
        """Read one JSON value."""
        start = self.skip(_SPACE).end()
        value, self.at = _JSON.raw_decode(self.text, start)
        written = self.text[start : self.at]
        return json.loads(unescape(written)) if LEAD in written else value

    def literal(self, *, gemma: bool = False) -> Any:
        """Read one value in Python's or JSON's notation, which templates mix. `gemma` also allows Gemma's."""
        if self.take("["):
            return self.items("]", lambda: self.literal(gemma=gemma))
        if self.take("{"):
            return dict(self.items("}", lambda: self._member(gemma=gemma)))
        text = self._string(gemma=gemma)
        if text is not None:
            return text
        word = self.expect(_SCALAR_PATTERN)[0].lower()
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        return int(word) if word.lstrip("-").isdecimal() else float(word)

    def items(self, closing: str, read_item: Callable[[], Any]) -> list[Any]:
        """Read items with commas between them, and the closing bracket."""
        items = []
        while not self.take(closing):
            items.append(read_item())
            if self.take(closing):
                break
            if not self.take(","):
                raise ValueError(f"Expected a comma at character {self.at}.")
        return items

    def _member(self, *, gemma: bool) -> tuple[str, Any]:
        key = self._string(gemma=gemma)
        if key is None and gemma:
            key = unescape(self.expect(_GEMMA_KEY)[1])
        if key is None or not self.take(":"):
            raise ValueError(f"Expected a key and a colon at character {self.at}.")
        return key, self.literal(gemma=gemma)

    def _string(self, *, gemma: bool) -> str | None:
        if gemma and (match := self.skip(_GEMMA_STRING)):
            return unescape(match[1])
        if match := self.skip(_QUOTED):
            text = _ESCAPE.sub(_unescaped_character, unescape(match[2]))
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON writes some characters as pairs.
        return None


def _unescaped_character(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED_LETTERS.get(code, code)


def candidate_values(written: str, printed_types: frozenset[type] | None) -> Any:
    """List what a value with no quotes or type can stand for: the text itself, or the value that it parses to.

    The value comes first only if the template would have written it so. `printed_types` are those that the template
    prints as Python does. It writes the others as JSON. With None, it writes only strings in this place.
    """
    text = unescape(written)
    try:
        value = _unquoted_value(written)
        as_json = json.dumps(value, ensure_ascii=False, allow_nan=False)
        as_json.encode()  # A lone surrogate is not text.
    except (ValueError, OverflowError, RecursionError):
        return text
    options = [text, value]
    if printed_types is not None:
        as_template_writes = repr(value) if type(value) in printed_types else as_json
        if as_template_writes == text:
            options = [value, text]
    if isinstance(value, float) and value.is_integer():
        options.append(int(value))
    if type(value) is int and value in (0, 1):
        options.append(bool(value))
    return CandidateValues(options)


def _unquoted_value(written: str) -> Any:
    if written.lstrip().startswith(("'", '"')):
        raise ValueError("The quotes are part of the text.")
    with suppress(ValueError):
        return json.loads(unescape(written))
    return parse_literal(written)


def parse_literal(written: str) -> Any:
    """Parse text that is one value in Python's or JSON's notation and nothing else, or raise ValueError."""
    cursor = TextCursor(written.strip())
    value = cursor.literal()
    if cursor.at < len(cursor.text):
        raise ValueError("More follows the value.")
    return value
