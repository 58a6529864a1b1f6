"""Finding text in a stored episode, in the form in which the viewer shows it."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from longrein.trajectories import rows
from longrein.trajectories.reader import Trajectories
from longrein.types.messages import Part, TemplateArgs, ToolCall

Pattern = re.Pattern[str]
_TERMINAL_COLOR = re.compile(r"\x1b\[[\d;]*m")
_CHARACTERS_BEFORE = 30


@dataclass(frozen=True, kw_only=True)
class Match:
    """Where an episode holds the text that was searched for."""

    place: str | int
    """A turn's number, the name of a field, or "log NAME"."""
    excerpt: str
    """The text from shortly before the match."""


def pattern_for(text: str) -> Pattern | None:
    """Compile a pattern for the words in any case, with any space between them, and with accents composed or not.

    Returns None if there are no words.
    """
    if not text.split():
        return None
    forms = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
    choices = [r"\s+".join(map(re.escape, form.split())) for form in forms]
    return re.compile("|".join(choices), re.IGNORECASE)


def first_match(stored: Trajectories, episode_id: str, pattern: Pattern) -> Match | None:
    """Find the first place in an episode that holds the pattern."""
    for place, text in _texts(stored, episode_id):
        match = pattern.search(text)
        if match:
            return Match(place=place, excerpt=text[max(match.start() - _CHARACTERS_BEFORE, 0) :])
    return None


def as_shown(part: Part) -> str:
    """Return a part's text. That of a tool call is its name and its arguments by name, with escapes undone."""
    if not isinstance(part, ToolCall):
        return part.text
    try:
        arguments = json.loads(part.arguments)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        return f"{part.name} {part.arguments}"
    entries = [f"{name} {value if isinstance(value, str) else _indented(value)}" for name, value in arguments.items()]
    return " ".join([part.name, *entries]).encode(errors="replace").decode()  # JSON can spell half a surrogate pair.


def _indented(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _texts(stored: Trajectories, episode_id: str) -> Iterator[tuple[str | int, str]]:
    """Yield each text of an episode, with its place."""
    episode = stored.episode(episode_id)
    if episode is None:
        return
    settings = episode.settings
    fields = {"id": episode.id, "task": settings.task, "group": settings.group, "fault": episode.outcome.fault}
    yield from ((name, text) for name, text in fields.items() if text)
    query = "SELECT number, request, reply FROM turns WHERE episode = :id ORDER BY number"
    for row in stored.select(query, {"id": episode_id}):
        number = row["number"]
        request = rows.decode("request", row["request"])
        reply = rows.decode("reply", row["reply"])
        for message in (*request.messages, reply):
            yield from ((number, as_shown(part)) for part in message.parts)
            yield from ((number, call.arguments) for call in message.calls)  # As the tokens spell them.
        if request.template_args is not None and request.template_args.tools != TemplateArgs().tools:
            yield number, json.dumps(json.loads(request.template_args.tools), ensure_ascii=False)
    for name, text in episode.outcome.logs.items():
        yield f"log {name}", _TERMINAL_COLOR.sub("", text)
