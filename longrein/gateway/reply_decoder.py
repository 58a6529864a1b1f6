"""A reply's ids as its parts. A stop string ends its text, and means nothing in its reasoning or in a call."""

import bisect
from collections.abc import Callable, Sequence

from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.parser import ReplyParser
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.messages import Message, Part, Text


class ReplyDecoder:
    """An incremental decoder of one reply, from ids to reasoning, text and tool calls."""

    def __init__(
        self, detokenizer: Detokenizer, parser: ReplyParser, stops: tuple[str, ...], before: Sequence[Part] = ()
    ) -> None:
        """Start after `before`, the parts that the reply has ahead of the ids that are decoded here."""
        self.parser = parser
        self.parts = list(before)
        """The parts, or pieces of parts, that are certain. The list only grows."""
        self.stop_string: str | None = None
        """The stop string that has ended the text."""
        self._detokenizer = detokenizer
        self._stops = stops
        self._held = ""

    @property
    def is_in_text(self) -> bool:
        """Whether the last thing that the model has written is text."""
        if self.parser.is_in_reasoning or self.parser.is_in_call:
            return False
        return bool(self._held) or (bool(self.parts) and isinstance(self.parts[-1], Text))

    @property
    def first_text(self) -> str:
        """The first piece of text that is not blank, or "" if there has been none."""
        return next((part.text.strip() for part in self.parts if isinstance(part, Text) and part.text.strip()), "")

    def feed(self, ids: list[int]) -> None:
        """Take all the ids so far."""
        self._add(self.parser.feed(self._detokenizer.feed(ids)))

    def finish(self, ids: list[int], *, ended: bool) -> None:
        """Take all the reply's ids. `ended` says that the last is the one with which the model ended its turn."""
        self._add(self.parser.feed(self._detokenizer.finish(ids[:-1] if ended else ids)))
        self._add(self.parser.finish(cut_short=not ended))
        self._release(len(self._held))

    def message(self) -> Message:
        """Return the parts so far as one message."""
        return Message.assistant(self.parts)

    def _add(self, parts: list[Part]) -> None:
        for part in parts:
            if self.stop_string is not None:
                return
            if isinstance(part, Text):
                self._add_text(part.text)
            else:
                self._release(len(self._held))
                self.parts.append(part)

    def _add_text(self, text: str) -> None:
        """Add text, but hold back an end that may be the start of a stop string."""
        self._held += text
        matches = [(self._held.find(stop), stop) for stop in self._stops if stop in self._held]
        if matches:
            end, self.stop_string = min(matches)
            self._held = self._held[:end]
            self._release(end)
            return
        self._release(self._start_of_possible_stop())

    def _start_of_possible_stop(self) -> int:
        """Find where the held text could begin a stop string, or return its length if it cannot."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(self._held) - longest, 0), len(self._held)):
            ending = self._held[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(self._held)

    def _release(self, count: int) -> None:
        if count:
            self.parts.append(Text(self._held[:count]))
            self._held = self._held[count:]


def start_of_text(ids: list[int], new_decoder: Callable[[], ReplyDecoder], vocabulary: Vocabulary) -> int:
    """Count the ids of a reply that come before its text. They must not include the one that ended it."""

    def first_text(count: int) -> str:
        decoder = new_decoder()
        if count > len(ids):
            decoder.finish(ids, ended=False)
        else:
            decoder.feed(ids[:count])
        return decoder.first_text

    # The parser holds back whatever may be markup, so the text can begin some tokens before it first shows.
    shown_at = _first_where(len(ids) + 1, lambda count: bool(first_text(count)))
    text = first_text(shown_at)
    if not text:
        return len(ids)
    too_late = _first_where(shown_at, lambda start: text not in vocabulary.decode(ids[start:shown_at]))
    return max(too_late - 1, 0)


def _first_where(end: int, condition: Callable[[int], bool]) -> int:
    """Find the first number below `end` that meets a condition which stays met from there on, or return `end`."""
    return bisect.bisect_left(range(end), x=True, key=condition)
