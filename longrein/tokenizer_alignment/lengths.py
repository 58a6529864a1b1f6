"""Finding that a prompt cannot fit, without paying for all of it. Tokenizing takes hundreds of bytes for each token."""

import random

from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.messages import Conversation, Message, ToolCall

CHARACTERS_PER_TOKEN = 16
"""The most that a prompt may have for each token of the context. Prose and code have from three to five."""
ALWAYS_COUNTED = 2**20
"""A prompt of up to this many characters is judged by its tokens alone, however small the context."""
_MAX_REQUEST_TO_PROMPT_RATIO = 8
"""A request may have this many times the text of a prompt, because templates drop earlier reasoning."""
_USUAL_CHARACTERS_PER_TOKEN = 4
_SLICE_CHARACTERS = 32_000
_random = random.Random()
_STRETCH_CHARACTERS = 4096
_SAMPLE_CHARACTERS = 128
_MARGIN = 1.1
"""Each cut between two slices adds a few tokens, which is far less than this allows for."""


class PromptTooLong(Exception):
    """The prompt is far over the context. `tokens` is an estimate of its length."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


def character_count(message: Message) -> int:
    """Count the characters in all of a message's fields."""
    characters = len(message.name or "") + len(message.call_id or "")
    for part in message.parts:
        if isinstance(part, ToolCall):
            characters += len(part.id) + len(part.name) + len(part.arguments)
        else:
            characters += len(part.text)
    return characters


def check_conversation(conversation: Conversation, max_tokens: int) -> None:
    """Raise PromptTooLong if a request is too large to be worth rendering."""
    characters = len(conversation.template_args.tools) + len(conversation.template_args.template_kwargs)
    characters += sum(map(character_count, conversation.messages))
    max_characters = _MAX_REQUEST_TO_PROMPT_RATIO * _max_characters(max_tokens)
    if characters > max_characters or len(conversation.messages) > max_tokens:
        raise PromptTooLong(characters // _USUAL_CHARACTERS_PER_TOKEN + len(conversation.messages))


def check_text(vocabulary: Vocabulary, text: str, max_tokens: int) -> None:
    """Raise PromptTooLong if a prompt's text is far over `max_tokens`. Counting stops as soon as it is."""
    if len(text) > _max_characters(max_tokens):
        raise PromptTooLong(len(text) // _USUAL_CHARACTERS_PER_TOKEN)
    if len(text) <= _SLICE_CHARACTERS or len(text.encode()) <= max_tokens:
        return
    if _estimate_tokens(vocabulary, text) <= _MARGIN * max_tokens:  # What fits is then not tokenized twice.
        return
    tokens = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        end = min(start + _SLICE_CHARACTERS, len(text))
        tokens += len(vocabulary.encode(text[start:end]))
        if tokens > _MARGIN * max_tokens:
            raise PromptTooLong(tokens * len(text) // end)


def _estimate_tokens(vocabulary: Vocabulary, text: str) -> int:
    """Estimate a length from a sample of each stretch. It is drawn at random, so no text can be made to look short."""
    starts = (start + _random.randrange(_STRETCH_CHARACTERS) for start in range(0, len(text), _STRETCH_CHARACTERS))
    sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
    return len(vocabulary.encode(sample)) * len(text) // len(sample)


def _max_characters(max_tokens: int) -> int:
    return max(ALWAYS_COUNTED, CHARACTERS_PER_TOKEN * max_tokens)
