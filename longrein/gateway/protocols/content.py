"""How the blocks of a message become one text, in every protocol."""

from collections.abc import Iterable

from longrein.gateway.protocols.fields import JsonObject
from longrein.telemetry.logs import warn_once
from longrein.types.errors import RequestError

FAILED = "[The call failed.]"
"""The line that goes before a result that its protocol marks as an error, since templates have no such mark."""
MEDIA = {
    "image": "An image",
    "image_url": "An image",
    "input_image": "An image",
    "audio": "Audio",
    "input_audio": "Audio",
    "video": "A video",
    "video_url": "A video",
    "document": "A file",
    "file": "A file",
    "input_file": "A file",
}
"""The types of part that a model of text cannot be shown, with what to call each."""


def lines(texts: Iterable[str | None]) -> str:
    """Join texts with newlines. With no gap, "Count to 1" and "2 is too far" would be "Count to 12 is too far"."""
    return "\n".join(filter(None, texts))


def paragraphs(*texts: str | None) -> str:
    """Join the texts that are not empty with blank lines."""
    return "\n\n".join(filter(None, texts))


def in_place_of(kind: str, at: str, *, in_result: bool) -> str:
    """Return the line that stands for media in a tool's result, and refuse any other part that is not text.

    A result stays in the history, so refusing it would refuse every later call of the episode. The user's message
    straight after a result counts as a part of it, since that is where clients put what a result cannot hold.
    """
    if kind not in MEDIA:
        raise RequestError(f"A part of type {kind!r:.80}, at `{at}`, cannot be shown to this model.", param=at)
    if not in_result:
        raise RequestError(f"This model takes only text, and `{at}` is of type {kind!r}.", param=at)
    warn_once(f"A tool's result has a part of type {kind!r}. The model is shown a line that says it is left out.")
    return f"[{MEDIA[kind]} is left out here, because this model takes only text.]"


def as_blocks(content: str | list[JsonObject] | None, text_type: str) -> list[JsonObject]:
    """Return content as a list of blocks, even if it was given as a string."""
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content or []
