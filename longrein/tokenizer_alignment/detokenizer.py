"""Sampled ids to text as they arrive."""

from tokenizers.decoders import DecodeStream

from longrein.core.turns import Ids
from longrein.tokenizer_alignment.vocabulary import Vocabulary


class Detokenizer:
    """Holds back half a character, and anything that may become a stop string. The text ends before one."""

    def __init__(self, vocabulary: Vocabulary, stops: tuple[str, ...], after: Ids | None = None) -> None:
        """`after` is text that the reply carries on. Without it, some tokenizers drop a leading space."""
        self.stopped: str | None = None
        """The stop string that ended the text."""
        self._vocabulary = vocabulary
        self._stops = stops
        self._lead = [] if after is None else after[-1:].tolist()
        if "\ufffd" in vocabulary.decode(self._lead):
            self._lead = []
        self._stream = DecodeStream(self._lead, skip_special_tokens=False)
        self._ids_seen, self._characters_seen = 0, len(vocabulary.decode(self._lead))
        self._held = ""

    def feed(self, ids: list[int]) -> str:
        """Takes all the ids so far, and gives the text that is new."""
        new, self._ids_seen = ids[self._ids_seen :], len(ids)
        text = (self._stream.step(self._vocabulary.tokenizer, new) if new else None) or ""
        self._characters_seen += len(text)
        return self._release(text, final=False)

    def finish(self, ids: list[int]) -> str:
        return self._release(self._vocabulary.decode(self._lead + ids)[self._characters_seen :], final=True)

    def _release(self, text: str, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(found)
            return text[:end]
        partial = [n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
        cut = len(text) - (0 if final else max(partial, default=0))
        self._held = text[cut:]
        return text[:cut]
