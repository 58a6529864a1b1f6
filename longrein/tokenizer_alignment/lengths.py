"""Finding that a prompt cannot fit, without paying for all of it. Tokenizing takes hundreds of bytes for each token."""

import random

from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.messages import Conversation, Message, ToolCall

CHARACTERS_PER_TOKEN = 16
"""The most that a prompt may have for each token of the context. Prose and code have from three to five."""
ALWAYS_COUNTED = 2**20
"""A prompt of up to this many characters is judged by its tokens alone, however small the context."""
_DROPPED_SHARE = 8
"""A request may have this many times the text of a prompt, because templates drop earlier reasoning."""
_USUAL_CHARACTERS_PER_TOKEN = 4
_SLICE = 32_000
_random = random.Random()
_STRETCH = 4096
_SAMPLED = 128
_MARGIN = 1.1
"""Each cut between two slices adds a few tokens, which is far less than this allows for."""


class TooLong(Exception):
    """The prompt is far over the context. `tokens` is an estimate of its length."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


def size_of(message: Message) -> int:
    """The characters in all of a message's fields."""
    characters = len(message.name or "") + len(message.call_id or "")
    for part in message.parts:
        if isinstance(part, ToolCall):
            characters += len(part.id) + len(part.name) + len(part.arguments)
        else:
            characters += len(part.text)
    return characters


def check_conversation(conversation: Conversation, max_tokens: int) -> None:
    """Raises TooLong if a request is too large to be worth rendering."""
    characters = len(conversation.template_args.tools) + len(conversation.template_args.template_kwargs)
    characters += sum(map(size_of, conversation.messages))
    if characters > _DROPPED_SHARE * _max_characters(max_tokens) or len(conversation.messages) > max_tokens:
        raise TooLong(characters // _USUAL_CHARACTERS_PER_TOKEN + len(conversation.messages))


def check_text(vocabulary: Vocabulary, text: str, max_tokens: int) -> None:
    """Raises TooLong if a prompt's text is far over `max_tokens`. It counts a slice at a time, and stops early."""
    if len(text) > _max_characters(max_tokens):
        raise TooLong(len(text) // _USUAL_CHARACTERS_PER_TOKEN)
    if len(text) <= _SLICE or len(text.encode()) <= max_tokens:
        return
    if _estimate_tokens(vocabulary, text) <= _MARGIN * max_tokens:  # What fits is then not tokenized twice.
        return
    tokens = 0
    for start in range(0, len(text), _SLICE):
        end = min(start + _SLICE, len(text))
        tokens += len(vocabulary.encode(text[start:end]))
        if tokens > _MARGIN * max_tokens:
            raise TooLong(tokens * len(text) // end)


def _estimate_tokens(vocabulary: Vocabulary, text: str) -> int:
    """From a sample of each stretch of the text. It is drawn at random, so that no text can be made to look short."""
    starts = (start + _random.randrange(_STRETCH) for start in range(0, len(text), _STRETCH))
    sample = "".join(text[start : start + _SAMPLED] for start in starts)
    return len(vocabulary.encode(sample)) * len(text) // len(sample)


def _max_characters(max_tokens: int) -> int:
    return max(ALWAYS_COUNTED, CHARACTERS_PER_TOKEN * max_tokens)
