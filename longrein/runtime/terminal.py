"""What may reach a terminal. Task files, sandboxes and models write much of the text that Longrein prints."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from longrein.redaction.masking import masked

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes but tab and line feed, the marks that reorder text, and what stands for bytes that are not UTF-8."""


def printable(text: str) -> str:
    """Return the text without keys, and with each control character spelled as JSON spells it."""
    return _CONTROLS.sub(lambda control: json.dumps(control[0])[1:-1], masked(text).replace("\r\n", "\n"))


@contextmanager
def guarded_stdout() -> Iterator[None]:
    """Make all that is printed `printable`, whether by us or by a user's verifier. This changes no JSON's meaning."""
    with redirect_stdout(cast(TextIO, _Guarded(sys.stdout))):
        yield


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def rich_proxied_file(self) -> TextIO:
        """The stream that rich writes to, since its colors are control codes too. Give rich only `printable` text."""
        return getattr(self._stream, "rich_proxied_file", self._stream)

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
