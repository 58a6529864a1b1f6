"""Sampled ids to text as they arrive, such that only a control token itself can act as one."""

import itertools

from tokenizers.decoders import DecodeStream

from longrein.tokenizer_alignment.vocabulary import BREAK, LEAD, LITERAL_LEAD, Vocabulary
from longrein.types.turns import Ids


class Detokenizer:
    """Holds back half a character until the rest of it has come.

    Where ordinary tokens spell a control token, the text has a mark inside that spelling, as an escaped message does.
    So no pattern of a response format matches there. `ReplyParser` takes the marks out again.
    """

    def __init__(self, vocabulary: Vocabulary, after: Ids | None = None) -> None:
        """`after` is text that the reply carries on. Without it, some tokenizers drop a leading space."""
        self._vocabulary = vocabulary
        self._ids_seen = 0
        self._stream: DecodeStream | None = None
        lead = [] if after is None else after[-1:].tolist()
        self._start_run([] if "\ufffd" in vocabulary.decode(lead) else lead)

    def feed(self, ids: list[int]) -> str:
        """Takes all the ids so far, and gives the text that is new."""
        text, ordinary = self._up_to_last_control(ids)
        if ordinary:
            self._stream = self._stream or DecodeStream(self._run, skip_special_tokens=False)
            self._run += ordinary
            decoded = self._stream.step(self._vocabulary.tokenizer, ordinary) or ""
            self._characters_seen += len(decoded)
            text += self._marked(decoded)
        return text

    def finish(self, ids: list[int]) -> str:
        text, ordinary = self._up_to_last_control(ids)
        return text + self._marked(self._rest_of_run(ordinary))

    def _start_run(self, lead: list[int]) -> None:
        """Begins a run of ordinary tokens, which are decoded after `lead`, the token before them."""
        self._run = lead
        self._characters_seen = len(self._vocabulary.decode(lead))
        self._stream = None
        self._recent = ""

    def _rest_of_run(self, ids: list[int]) -> str:
        return self._vocabulary.decode(self._run + ids)[self._characters_seen :]

    def _up_to_last_control(self, ids: list[int]) -> tuple[str, list[int]]:
        """Decodes the new ids as far as the last control token among them. Also returns the ids after it."""
        new = ids[self._ids_seen :]
        self._ids_seen = len(ids)
        spellings, pieces, start = self._vocabulary.control_spellings, [], 0
        for index in [index for index, token in enumerate(new) if token in spellings]:
            spelling = spellings[new[index]]
            pieces += [self._marked(self._rest_of_run(new[start : index + 1]).removesuffix(spelling)), spelling]
            self._start_run([new[index]])
            start = index + 1
        return "".join(pieces), new[start:]

    def _marked(self, text: str) -> str:
        """Breaks each control spelling before its last character, so that no text has to wait for the next token."""
        known = len(self._recent)
        text = self._recent + text.replace(LEAD, LITERAL_LEAD)
        self._recent = text[-self._vocabulary.longest_control :]
        cuts, search_from = set(), 0
        while match := self._vocabulary.control_pattern.search(text, search_from):
            if match.end() > known:
                cuts.add(match.end() - 1)
            search_from = match.start() + 1
        edges = [known, *sorted(cuts), len(text)]
        return BREAK.join(text[start:end] for start, end in itertools.pairwise(edges))
