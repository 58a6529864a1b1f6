"""A short cut for ASCII text under byte-level BPE: split it as the tokenizer does, and remember each word's ids.

`tokenizers` tracks where each character came from, which is three quarters of its time and was a quarter of a call's.
"""

import functools
import itertools
import json
import re
import struct
from typing import Self

import numpy as np
from tokenizers import Tokenizer, models

from longrein.types.turns import Ids

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""What the ByteLevel pre-tokenizer splits by, if it splits."""
_REMEMBERED, _LONGEST = 50_000, 64
_AWKWARD = " ".join(
    map("".join, itertools.product(["a", "Z", "'S", "'ll", "1234", " ", "\n", "\r\n", "\t", "/"], repeat=3))
)
_TRIAL = _AWKWARD + "".join(f"{c}a{c}{c} {c}1 {c}\n" for c in map(chr, range(128)))


@functools.cache
def byte_alphabet() -> dict[int, str]:
    """Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + i) for i, byte in enumerate(others)}


def _for_ascii(pattern: str) -> re.Pattern[str]:
    """Python's `re` has no Unicode properties, and on ASCII it needs none."""
    ranges = {"L": "A-Za-z", "Lu": "A-Z", "Ll": "a-z", "N": "0-9", "Lt": "", "Lm": "", "Lo": "", "M": ""}

    def to_template_message(found: re.Match[str]) -> str:
        as_set = found[0] if found[0][0] == "[" else f"[{found[0]}]"
        return re.sub(r"\\p\{(\w+)\}", lambda name: ranges[name[1]], as_set)

    return re.compile(re.sub(r"\[.*?\]|\\p\{\w+\}", to_template_message, pattern), re.ASCII)


def _packed(ids: list[int]) -> bytes:
    return struct.pack(f"<{len(ids)}i", *ids)


class Words(dict[str, bytes]):
    """Each word's ids, packed as an array's bytes."""

    def __init__(self, tokenizer: Tokenizer, pattern: str, added: re.Pattern[str]) -> None:
        self._model = tokenizer.model
        self._word = _for_ascii(pattern)
        self._added = re.compile(f"({added.pattern})")
        self._added_ids = {token.content: _packed([i]) for i, token in tokenizer.get_added_tokens_decoder().items()}

    @classmethod
    def of(cls, tokenizer: Tokenizer, added: re.Pattern[str]) -> Self | None:
        """None unless the tokenizer is of the plain kind, and a trial gives the same ids. `added` finds its tokens."""
        tokens = tokenizer.get_added_tokens_decoder().values()
        if any(t.lstrip or t.rstrip or t.single_word for t in tokens) or not isinstance(tokenizer.model, models.BPE):
            return None
        match [part and json.loads(part.__getstate__()) for part in (tokenizer.normalizer, tokenizer.pre_tokenizer)]:
            case [None | {"type": "NFC"}, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
                pattern = _GPT2
            case [
                None | {"type": "NFC"},
                {
                    "pretokenizers": [
                        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
                    ]
                },
            ]:
                pass
            case _:
                return None
        try:
            words = cls(tokenizer, pattern, added)
        except (re.error, KeyError):
            return None
        trial = _TRIAL + " \n".join(sorted(words._added_ids))
        ids = None if words._word.groups else words.encode(trial)
        return (
            words if ids is not None and ids.tolist() == tokenizer.encode(trial, add_special_tokens=False).ids else None
        )

    def encode(self, text: str) -> Ids | None:
        """None where the two regex engines, or a normalizer, could differ: on anything but ASCII."""
        ids: list[bytes] = []
        for place, piece in enumerate(self._added.split(text)):
            if place % 2:
                ids.append(self._added_ids[piece])
                continue
            if not piece.isascii() or len("".join(words := self._word.findall(piece))) != len(piece):
                return None
            ids += map(self.__getitem__, words)
        return np.frombuffer(b"".join(ids), "<i4")

    def __missing__(self, word: str) -> bytes:
        ids = _packed([token.id for token in self._model.tokenize(word.translate(byte_alphabet()))])
        if len(self) >= _REMEMBERED:
            self.clear()
        if len(word) <= _LONGEST:
            self[word] = ids
        return ids
