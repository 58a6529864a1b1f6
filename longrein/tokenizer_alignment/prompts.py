"""A prompt as a chain of pieces, each of which ties some of the template's text to its ids."""

from dataclasses import dataclass

import numpy as np

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.turns import Ids


@dataclass(slots=True, eq=False, kw_only=True)
class PromptPiece:
    """The last piece of a prompt, which stands for all of it.

    An episode's prompts share their earlier pieces, so its memory follows the new text and not the history.
    """

    previous: "PromptPiece | None"
    text: str
    """The text as the template renders it. For one of the model's own turns, the ids may decode differently."""
    ids: Ids
    first_control: str = ""
    """The control token that the piece starts with, if any. Only there can tokenizing start afresh."""

    def pieces(self) -> list["PromptPiece"]:
        """List all the prompt's pieces, from the first to this one."""
        pieces: list[PromptPiece] = []
        piece: PromptPiece | None = self
        while piece is not None:
            pieces.append(piece)
            piece = piece.previous
        return pieces[::-1]

    def whole_text(self) -> str:
        """Join the text of all the prompt's pieces."""
        return "".join([piece.text for piece in self.pieces()])

    def share_last_ids(self, count: int, following: Ids) -> Ids:
        """Return the prompt's last `count` ids and then `following`, in one array.

        The pieces that had those ids become views of that array, so an episode holds each id once.
        """
        pieces = self.pieces()
        moved: list[PromptPiece] = []
        moved_length = 0
        while moved_length < count:
            moved.insert(0, pieces.pop())
            moved_length += len(moved[0].ids)
        joined = np.concatenate([*(piece.ids for piece in moved), following])
        start = 0
        for piece in moved:
            piece.ids = joined[start : start + len(piece.ids)]
            start += len(piece.ids)
        return joined[moved_length - count :]


def append_text(model: ChatModel, previous: PromptPiece | None, text: str) -> PromptPiece:
    """Tokenize text that opens a prompt or starts with a control token, and add it to the prompt.

    What follows the last turn's end becomes a piece of its own, as that is the part which templates rewrite.
    """
    vocabulary = model.vocabulary
    ids = vocabulary.encode(text)
    control = vocabulary.control_pattern.match(text)
    first_control = control[0] if control else ""
    turn_ends = list(model.end_of_turn_pattern.finditer(text, 1))
    if not turn_ends:
        return PromptPiece(previous=previous, text=text, ids=ids, first_control=first_control)
    end_of_turn_token = turn_ends[-1][0]
    text_cut = turn_ends[-1].start()
    ids_cut = int(np.flatnonzero(ids == vocabulary.controls[end_of_turn_token])[-1])
    head = PromptPiece(previous=previous, text=text[:text_cut], ids=ids[:ids_cut], first_control=first_control)
    return PromptPiece(previous=head, text=text[text_cut:], ids=ids[ids_cut:], first_control=end_of_turn_token)


def reusable_prefix(model: ChatModel, earlier: PromptPiece | None, text: str) -> tuple[PromptPiece | None, str]:
    """Return as many pieces of an earlier prompt as a new text can keep, and the rest of that text."""
    if earlier is None:
        return None, text
    kept = None
    kept_length = 0
    offset = 0
    for piece in earlier.pieces():
        control = model.vocabulary.control_pattern.match(text, offset)
        if control and control[0] == piece.first_control:
            kept = piece.previous
            kept_length = offset
        if not text.startswith(piece.text, offset):
            break
        offset += len(piece.text)
    return kept, text[kept_length:]
