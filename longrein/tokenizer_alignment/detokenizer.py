"""Sampled ids to text as they arrive, such that only a control token itself can act as one."""

import itertools

from tokenizers.decoders import DecodeStream

from longrein.tokenizer_alignment.vocabulary import BREAK, LEAD, LITERAL_LEAD, Vocabulary
from longrein.types.turns import Ids


class Detokenizer:
    """An incremental decoder of one reply, which holds back half a character until the rest of it has come.

    Where ordinary tokens decode to a control token's text, the result has a mark inside that text, as an escaped
    message does. So no pattern of a response format matches there. `ReplyParser` takes the marks out again.
    """

    def __init__(self, vocabulary: Vocabulary, after: Ids | None = None) -> None:
        """`after` is text that the reply carries on. Without it, some tokenizers drop a leading space."""
        self._vocabulary = vocabulary
        self._ids_seen = 0
        self._stream: DecodeStream | None = None
        previous = [] if after is None else after[-1:].tolist()
        self._start_run([] if "\ufffd" in vocabulary.decode(previous) else previous)

    def feed(self, ids: list[int]) -> str:
        """Take all the ids so far, and return the text that is new."""
        text, ordinary_ids = self._decode_to_last_control(ids)
        if ordinary_ids:
            self._stream = self._stream or DecodeStream(self._run, skip_special_tokens=False)
            self._run += ordinary_ids
            decoded = self._stream.step(self._vocabulary.tokenizer, ordinary_ids) or ""
            self._characters_seen += len(decoded)
            text += self._escaped(decoded)
        return text

    def finish(self, ids: list[int]) -> str:
        """Take all the reply's ids, and return the rest of its text, with nothing held back."""
        text, ordinary_ids = self._decode_to_last_control(ids)
        return text + self._escaped(self._rest_of_run(ordinary_ids))

    def _start_run(self, previous: list[int]) -> None:
        """Begin a run of ordinary tokens, which are decoded after `previous`, the token before them."""
        self._run = previous
        self._characters_seen = len(self._vocabulary.decode(previous))
        self._stream = None
        self._recent_text = ""

    def _rest_of_run(self, ids: list[int]) -> str:
        return self._vocabulary.decode(self._run + ids)[self._characters_seen :]

    def _decode_to_last_control(self, ids: list[int]) -> tuple[str, list[int]]:
        """Decode the new ids as far as the last control token among them. Also return the ids after it."""
        new_ids = ids[self._ids_seen :]
        self._ids_seen = len(ids)
        control_texts = self._vocabulary.control_texts
        control_indices = [index for index, token in enumerate(new_ids) if token in control_texts]
        pieces = []
        start = 0
        for index in control_indices:
            control_text = control_texts[new_ids[index]]
            ordinary_text = self._rest_of_run(new_ids[start : index + 1]).removesuffix(control_text)
            pieces += [self._escaped(ordinary_text), control_text]
            self._start_run([new_ids[index]])
            start = index + 1
        return "".join(pieces), new_ids[start:]

    def _escaped(self, new_text: str) -> str:
        """Break each control token's text before its last character, so that no text has to wait for the next token."""
        already_sent = len(self._recent_text)
        text = self._recent_text + new_text.replace(LEAD, LITERAL_LEAD)
        self._recent_text = text[-self._vocabulary.longest_control :]
        cuts = set()
        search_from = 0
        while match := self._vocabulary.control_pattern.search(text, search_from):
            if match.end() > already_sent:
                cuts.add(match.end() - 1)
            search_from = match.start() + 1
        edges = [already_sent, *sorted(cuts), len(text)]
        return BREAK.join(text[start:end] for start, end in itertools.pairwise(edges))
