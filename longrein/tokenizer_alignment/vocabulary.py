r"""Text to ids and back, such that only a template can produce a control token.

A message may quote a control token, such as `<|im_end|>` in a tool's output. Before the template sees the message,
`Vocabulary.escape` puts an invisible mark, BREAK, inside each such quotation. `tokenizers` splits added tokens out
before it normalizes, so it finds none there. Our normalizer then deletes the mark, and the quotation is encoded as
plain text.

Every mark is a pair of Unicode noncharacters that begins with LEAD. A LEAD in the text itself becomes LITERAL_LEAD.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, normalizers

from longrein.types.turns import Ids, as_ids, common_prefix

LEAD = "\ufdd0"
BREAK = LEAD + "\ufdd1"
LITERAL_LEAD = LEAD + "\ufdd2"
_PRINTED_LEAD = "\\ufdd0"
"""LEAD as `repr` and ASCII-only JSON print it."""
_PRINTED_MARK = re.compile(r"\\ufdd0\\u(fdd[1-9a-f])")


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_of_character()


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the longest of some strings. With no strings, it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def shared_length(first: str, second: str) -> int:
    """Count the leading characters that two strings share."""
    if second.startswith(first):
        return len(first)
    return common_prefix(_code_points(first), _code_points(second))


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4")


def restore_marks(text: str) -> str:
    """Undo what `repr` and ASCII-only JSON do to a mark, when a template prints a value that way."""
    if _PRINTED_LEAD not in text:
        return text
    return _PRINTED_MARK.sub(_restored_mark, text)


def _restored_mark(printed: re.Match[str]) -> str:
    mark = LEAD + chr(int(printed[1], 16))
    # A LEAD that was in the value itself stays as the template prints it.
    return _PRINTED_LEAD if mark == LITERAL_LEAD else mark


def unescape(text: str) -> str:
    """Take out the marks that `Vocabulary.escape` or a `Detokenizer` put in."""
    return text.replace(BREAK, "").replace(LITERAL_LEAD, LEAD)


class Vocabulary:
    """A model's tokenizer, and which of its tokens are control tokens."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder()
        self.controls: dict[str, int] = {}
        """The id of each special token, and of each other added one that the template writes, such as `<tool_call>`."""
        for token_id, token in added_tokens.items():
            if len(token.content.strip()) > 1 and (token.special or token.content in template_source):
                self.controls[token.content] = token_id
        self.control_pattern = any_of(self.controls)
        self.control_texts = {token_id: text for text, token_id in self.controls.items()}
        self.longest_control = max(map(len, self.controls), default=1)
        self._escapable = any_of([*self.controls, LEAD, _PRINTED_LEAD])
        # A token that is matched after normalizing would come together again once BREAK is deleted.
        self._cut_at_breaks = any(added_tokens[token_id].normalized for token_id in self.controls.values())
        self._unescaping_tokenizer = _with_unescaping(tokenizer)

    def escape(self, value: Any, keep: frozenset[str] = frozenset()) -> Any:
        """Break each control token's text, other than those in `keep`, in a string or anywhere in a JSON value."""
        if isinstance(value, str):
            return self._escapable.sub(lambda match: self._escaped(match[0], keep), value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, rendered: str) -> Ids:
        """Encode what a template made of escaped messages."""
        if LEAD not in rendered:
            return as_ids(self.tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids)
        texts = rendered.split(BREAK) if self._cut_at_breaks else [rendered]
        encodings = self._unescaping_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return np.concatenate([as_ids(encoding.ids) for encoding in encodings])

    def decode(self, ids: Ids | list[int]) -> str:
        """Decode ids to text, with their special tokens."""
        id_list = ids if isinstance(ids, list) else ids.tolist()
        if not id_list:
            return ""
        return str(self.tokenizer.decode(id_list, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that one token stands for, which may be part of a character."""
        piece = self.tokenizer.id_to_token(token) or ""
        if piece in self.controls:
            return piece.encode()
        if isinstance(self.tokenizer.decoder, decoders.ByteLevel) and set(piece) <= _BYTE_OF_CHARACTER.keys():
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if byte_fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte_fallback[1])
        return piece.replace("▁", " ").encode()

    def token_text(self, token: int) -> str:
        """Return one token's text, with U+FFFD in place of a part of a character."""
        return self.token_bytes(token).decode(errors="replace")

    def _escaped(self, text: str, keep: frozenset[str]) -> str:
        if text == LEAD:
            return LITERAL_LEAD
        if text in keep:
            return text
        # The rest is searched again, since one control token's text can hold another's.
        return text[0] + BREAK + str(self.escape(text[1:]))


def _with_unescaping(tokenizer: Tokenizer) -> Tokenizer:
    """Copy a tokenizer, and have the copy's normalizer take the marks out first."""
    steps: list[Any] = [normalizers.Replace(BREAK, ""), normalizers.Replace(LITERAL_LEAD, LEAD)]
    if tokenizer.normalizer:
        steps.append(tokenizer.normalizer)
    copy: Tokenizer = Tokenizer.from_str(tokenizer.to_str())
    copy.model = tokenizer.model  # Shared, as it can take 100 MB.
    copy.normalizer = normalizers.Sequence(steps)
    return copy
