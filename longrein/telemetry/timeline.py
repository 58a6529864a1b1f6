"""A run's `timeline.jsonl`: the spans that belong to no episode, one on each line."""

from pathlib import Path

import msgspec

from longrein.types.spans import Span


class TimelineFile:
    """The file of a run's own spans.

    The built-in names are step (with wait, train and publish under it), update, evaluation, checkpoint and paused.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, span: Span) -> None:
        """Add a span that has ended."""
        self.path.touch(0o600)
        with self.path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(span))  # A line that a crash cut short then spoils no other.

    def read(self) -> list[Span]:
        """Return the spans in the order in which they ended, without any line that is not whole."""
        if not self.path.exists():
            return []
        spans = []
        for line in self.path.read_bytes().split(b"\n"):
            try:
                spans.append(msgspec.json.decode(line, type=Span))
            except msgspec.DecodeError:
                continue
        return spans
