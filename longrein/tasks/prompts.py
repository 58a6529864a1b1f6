"""A row's prompt as chat messages, and those messages as the one text that a harness takes."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from longrein.types.errors import LongreinError
from longrein.types.messages import Role

_ROLES = get_args(Role)
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def checked_messages(value: Any, column: str) -> list[dict[str, Any]]:
    """Return a column's chat messages, after refusing what the gateway would refuse or read as empty."""
    if not (value and isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise LongreinError(f"{column} must be a list of messages, such as {_EXAMPLE}, and is {value!r:.60}.")
    for number, message in enumerate(value, 1):
        where = f"message {number} of {column}"
        if message.get("role") not in _ROLES:
            raise LongreinError(f"{where} needs a role, which is one of {', '.join(_ROLES)}. Write it as {_EXAMPLE}.")
        message["role"] = sys.intern(message["role"])  # There can be millions.
        content = message.get("content")
        if content is None and not message.get("tool_calls"):
            raise LongreinError(f"{where} has no content. Write it as {_EXAMPLE}.")
        is_text_parts = isinstance(content, list) and all(map(_is_text_part, content))
        if not (isinstance(content, str | None) or is_text_parts):
            raise LongreinError(f"the content of {where} must be text, in quotes, and is {content!r:.60}.")
    return value


def as_one_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """Join messages into one prompt. If the assistant has already spoken, each begins with its role."""
    if any(message["role"] == "assistant" for message in messages):
        return "\n\n".join(f"{message['role'].capitalize()}: {text_of(message)}" for message in messages)
    return "\n\n".join(map(text_of, messages))


def text_of(message: Mapping[str, Any]) -> str:
    """Return a message's content as text, whether it is a string or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if part.get("text"))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
