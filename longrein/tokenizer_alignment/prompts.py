"""A prompt as a chain of pieces, each of which ties some of the template's text to its ids."""

from dataclasses import dataclass

import numpy as np

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.turns import Ids


@dataclass(slots=True, eq=False)
class Prompt:
    """The last piece of a prompt. Prompts share their earlier pieces, so memory follows the new text."""

    previous: "Prompt | None"
    text: str
    """As the template renders it. For one of the model's own turns, the ids may spell it differently."""
    ids: Ids
    opener: str = ""
    """The control token that the piece starts with, if any. Only there can tokenizing start afresh."""

    def pieces(self) -> list["Prompt"]:
        pieces: list[Prompt] = []
        piece: Prompt | None = self
        while piece is not None:
            pieces.append(piece)
            piece = piece.previous
        return pieces[::-1]

    def whole_text(self) -> str:
        return "".join([piece.text for piece in self.pieces()])

    def lend_ids(self, new: int, after: Ids) -> Ids:
        """Its last `new` ids and then `after`. The pieces are moved into that same array, so each id is held once."""
        pieces, moved, length = self.pieces(), list[Prompt](), 0
        while length < new:
            moved.insert(0, pieces.pop())
            length += len(moved[0].ids)
        whole, start = np.concatenate([*(piece.ids for piece in moved), after]), 0
        for piece in moved:
            piece.ids = whole[start : start + len(piece.ids)]
            start += len(piece.ids)
        return whole[length - new :]


def append_text(model: ChatModel, previous: Prompt | None, text: str) -> Prompt:
    """Tokenizes text that opens the prompt or starts with a control token.

    What follows the last turn's end becomes a piece of its own, as that is the part which templates rewrite.
    """
    vocabulary = model.vocabulary
    ids = vocabulary.encode(text)
    opener = match[0] if (match := vocabulary.control_pattern.match(text)) else ""
    enders = list(model.end_of_turn_pattern.finditer(text, 1))
    if not enders:
        return Prompt(previous, text, ids, opener)
    ender, at = enders[-1][0], enders[-1].start()
    cut = int(np.flatnonzero(ids == vocabulary.controls[ender])[-1])
    return Prompt(Prompt(previous, text[:at], ids[:cut], opener), text[at:], ids[cut:], ender)


def branch(model: ChatModel, earlier: Prompt | None, text: str) -> tuple[Prompt | None, str]:
    """As many pieces of an earlier prompt as a new text can keep, and the rest of that text."""
    kept, kept_length, offset = None, 0, 0
    for piece in earlier.pieces() if earlier else ():
        control = model.vocabulary.control_pattern.match(text, offset)
        if control and control[0] == piece.opener:
            kept, kept_length = piece.previous, offset
        if not text.startswith(piece.text, offset):
            break
        offset += len(piece.text)
    return kept, text[kept_length:]
