"""Text to ids and back, such that only a template can produce a control token."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, normalizers

from longrein.tokenizer_alignment.words import Words, byte_alphabet
from longrein.types.turns import Ids, as_ids, common_prefix

# Marks are pairs of Unicode noncharacters that begin with LEAD. `tokenizers` splits added tokens out before it
# normalizes, so a control spelling with BREAK inside, which our normalizer deletes, is encoded as plain text.
LEAD = "\ufdd0"
BREAK = LEAD + "\ufdd1"
LITERAL_LEAD = LEAD + "\ufdd2"
_SPELLED_LEAD = "\\ufdd0"
_BYTES = {character: byte for byte, character in byte_alphabet().items()}
_SPELLED_MARK = re.compile(r"\\ufdd0\\u(fdd[1-9a-f])")


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of some strings. With none, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def shared_length(a: str, b: str) -> int:
    """How many leading characters the two share."""
    if b.startswith(a):
        return len(a)
    return common_prefix(*(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4") for text in (a, b)))


def restore_marks(text: str) -> str:
    """Undoes what `repr` and ASCII-only JSON do to a mark, when a template prints a value that way."""
    if _SPELLED_LEAD not in text:
        return text
    # A LEAD that was in the value itself stays as the template prints it.
    return _SPELLED_MARK.sub(lambda match: _SPELLED_LEAD if match[1] == "fdd2" else LEAD + chr(int(match[1], 16)), text)


def unescape(text: str) -> str:
    return text.replace(BREAK, "").replace(LITERAL_LEAD, LEAD)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = tokenizer.get_added_tokens_decoder()
        self.controls: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in template_source)
        }
        """The special tokens, and the other added ones that the template writes, such as `<tool_call>`."""
        self.control_pattern = any_of(self.controls)
        self.control_spellings = {token_id: spelling for spelling, token_id in self.controls.items()}
        self.longest_control = max(map(len, self.controls), default=1)
        self._escapable = any_of([*self.controls, LEAD, _SPELLED_LEAD])
        # A token that is matched after normalizing would come together again once BREAK is deleted.
        self._cut_at_breaks = any(added[token_id].normalized for token_id in self.controls.values())
        steps: list[Any] = [normalizers.Replace(BREAK, ""), normalizers.Replace(LITERAL_LEAD, LEAD)]
        self._marked = Tokenizer.from_str(tokenizer.to_str())
        self._marked.model = tokenizer.model  # Shared, as it can take 100 MB.
        self._marked.normalizer = normalizers.Sequence(steps + [tokenizer.normalizer] * bool(tokenizer.normalizer))
        self.tokenizer = tokenizer
        self._words = Words.of(tokenizer, any_of(token.content for token in added.values()))

    def escape(self, value: Any, keep: frozenset[str] = frozenset()) -> Any:
        """Breaks each control spelling, other than those in `keep`, in a string or anywhere in a JSON value."""
        if isinstance(value, str):
            return self._escapable.sub(lambda match: self._broken(match[0], keep), value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, rendered: str) -> Ids:
        """Encodes what a template made of escaped messages."""
        if self._words is not None and (ids := self._words.encode(rendered)) is not None:
            return ids
        if LEAD not in rendered:
            return as_ids(self.tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids)
        texts = rendered.split(BREAK) if self._cut_at_breaks else [rendered]
        encodings = self._marked.encode_batch_fast(texts, add_special_tokens=False)
        return np.concatenate([as_ids(encoding.ids) for encoding in encodings])

    def decode(self, ids: Ids | list[int]) -> str:
        plain = ids if isinstance(ids, list) else ids.tolist()
        return str(self.tokenizer.decode(plain, skip_special_tokens=False)) if plain else ""

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece = self.tokenizer.id_to_token(token) or ""
        if piece in self.controls:
            return piece.encode()
        if isinstance(self.tokenizer.decoder, decoders.ByteLevel) and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()

    def _broken(self, spelling: str, keep: frozenset[str]) -> str:
        if spelling == LEAD:
            return LITERAL_LEAD
        # The rest is searched again, since one control spelling can hold another.
        return spelling if spelling in keep else spelling[0] + BREAK + self.escape(spelling[1:])
