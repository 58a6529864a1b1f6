"""A reply's ids as its parts. A stop string ends its text, and means nothing in its reasoning or in a call."""

import bisect
from collections.abc import Callable, Sequence

from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.parser import ReplyParser
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.messages import Message, Part, Text


class Reading:
    def __init__(
        self, detokenizer: Detokenizer, parser: ReplyParser, stops: tuple[str, ...], before: Sequence[Part] = ()
    ) -> None:
        """`before` are the parts that the reply has ahead of the ids that are read here."""
        self.parser = parser
        self.parts = list(before)
        """The parts, or pieces of parts, that are certain. The list only grows."""
        self.stop_string: str | None = None
        """The one that has ended the text."""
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
        return next((part.text.strip() for part in self.parts if isinstance(part, Text) and part.text.strip()), "")

    def feed(self, ids: list[int]) -> None:
        """Takes all the ids so far."""
        self._add(self.parser.feed(self._detokenizer.feed(ids)))

    def finish(self, ids: list[int], *, ended: bool) -> None:
        """`ended` says that the last id is the one with which the model ended its turn."""
        self._add(self.parser.feed(self._detokenizer.finish(ids[:-1] if ended else ids)))
        self._add(self.parser.finish(cut_short=not ended))
        self._release(len(self._held))

    def message(self) -> Message:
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
        """Holds back an end that may be the start of a stop string."""
        self._held += text
        if found := [(at, stop) for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            end, self.stop_string = min(found)
            self._held = self._held[:end]
            self._release(end)
            return
        self._release(self._start_of_possible_stop())

    def _start_of_possible_stop(self) -> int:
        """Where the held text begins to spell a stop string, or its length if it does not."""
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


def start_of_text(ids: list[int], new_reading: Callable[[], Reading], vocabulary: Vocabulary) -> int:
    """How many of a reply's ids come before its text. The ids must not include the one that ended it."""

    def first_text(count: int) -> str:
        reading = new_reading()
        if count > len(ids):
            reading.finish(ids, ended=False)
        else:
            reading.feed(ids[:count])
        return reading.first_text

    # The parser holds back whatever may be markup, so the text can begin some tokens before it first shows.
    shown_at = bisect.bisect_left(range(len(ids) + 1), True, key=lambda count: bool(first_text(count)))
    if not (text := first_text(shown_at)):
        return len(ids)
    too_late = bisect.bisect_left(
        range(shown_at), True, key=lambda start: text not in vocabulary.decode(ids[start:shown_at])
    )
    return max(too_late - 1, 0)
