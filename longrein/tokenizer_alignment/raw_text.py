"""Prompts that come as plain text, with no template: those of `/v1/completions`."""

import numpy as np
import xxhash

from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.trajectories.tree import TokenTree
from longrein.types.turns import Ids, Turn, as_ids


class RawTexts:
    """The texts of one episode's turns, so that a prompt which continues one keeps its sampled ids."""

    def __init__(self, vocabulary: Vocabulary, tree: TokenTree) -> None:
        self._vocabulary = vocabulary
        self._tree = tree
        self._seen: list[tuple[int, int, Turn]] = []

    def record(self, prompt: str, turn: Turn) -> None:
        if not turn.trimmed:
            text = prompt + turn.reply.text
            self._seen.append((len(text), _hash(text), turn))

    def continued(self, text: str) -> tuple[int, Turn] | None:
        """The longest earlier prompt and reply that the text starts with."""
        for length, digest, turn in sorted(self._seen, key=lambda seen: (-seen[0], -seen[2].number)):
            if length <= len(text) and _hash(text[:length]) == digest:
                return length, turn
        return None

    def ids(self, text: str) -> Ids:
        """A control spelling in the text is a control token, since the caller writes the template."""
        tokenizer, decode = self._vocabulary.tokenizer, self._vocabulary.decode
        if found := self.continued(text):
            length, turn = found
            known = np.concatenate([self._tree.prompt(turn), turn.body])
            rest = tokenizer.encode(text[length:], add_special_tokens=False).ids
            # Some tokenizers put a space before text that they are given alone.
            seam = known[-8:].tolist()
            if decode(seam + rest) == decode(seam) + text[length:]:
                return np.concatenate([known, as_ids(rest)])
        return as_ids(tokenizer.encode(text).ids)


def _hash(text: str) -> int:
    return xxhash.xxh3_128_intdigest(text.encode())
