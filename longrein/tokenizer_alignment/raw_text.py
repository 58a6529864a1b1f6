"""Prompts that come as plain text, with no template: those of `/v1/completions`."""

from dataclasses import dataclass

import numpy as np
import xxhash

from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.trajectories.tree import TokenTree
from longrein.types.turns import Ids, Turn, as_ids

_SEAM_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class _TurnText:
    """The text of one turn's prompt and reply, of which only a hash is kept."""

    turn: Turn
    length: int
    digest: int


class RawTextHistory:
    """The texts of one episode's turns, so that a prompt which continues one keeps its sampled ids."""

    def __init__(self, vocabulary: Vocabulary, tree: TokenTree) -> None:
        self._vocabulary = vocabulary
        self._tree = tree
        self._texts: list[_TurnText] = []

    def record(self, prompt: str, turn: Turn) -> None:
        """Note that a turn has answered a prompt."""
        if not turn.trimmed:
            text = prompt + turn.reply.text
            self._texts.append(_TurnText(turn=turn, length=len(text), digest=_hash(text)))

    def continuation_score(self, text: str) -> int:
        """Return the length of the longest earlier prompt and reply that a text starts with, or 0."""
        earlier = self._longest_prefix(text)
        return earlier.length if earlier else 0

    def encode(self, text: str) -> Ids:
        """Tokenize a prompt. A control token's text in it is that token, since the caller writes the template."""
        tokenizer = self._vocabulary.tokenizer
        decode = self._vocabulary.decode
        earlier = self._longest_prefix(text)
        if earlier is not None:
            known_ids = np.concatenate([self._tree.prompt(earlier.turn), earlier.turn.body])
            new_text = text[earlier.length :]
            new_ids = tokenizer.encode(new_text, add_special_tokens=False).ids
            # Some tokenizers put a space before text that they are given alone.
            seam = known_ids[-_SEAM_TOKENS:].tolist()
            if decode(seam + new_ids) == decode(seam) + new_text:
                return np.concatenate([known_ids, as_ids(new_ids)])
        return as_ids(tokenizer.encode(text).ids)

    def _longest_prefix(self, text: str) -> _TurnText | None:
        for earlier in sorted(self._texts, key=lambda seen: (seen.length, seen.turn.number), reverse=True):
            if earlier.length <= len(text) and _hash(text[: earlier.length]) == earlier.digest:
                return earlier
        return None


def _hash(text: str) -> int:
    return xxhash.xxh3_128_intdigest(text.encode())
