"""The keys that this process knows, and their replacement in whatever it stores, prints or gives to the model.

They are kept for the whole process, as any part of it can log an error that quotes one.
"""

import functools
import os
import re
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from longrein.redaction.key_patterns import HIDDEN, KeyContext, Reach, keys_in
from longrein.redaction.random_text import is_random

R = TypeVar("R", bound=msgspec.Struct)
_OWN_KEY = re.compile(rb"lr-(?:episode|admin|engine)-[\w-]{32}")
_JSON_STRING = re.compile(rb'"((?:[^"\\]++|\\.)*+)("?)', re.DOTALL)
_IN_NUMBERS = "0123456789.+-eE"
_SEPARATORS = "\\\"' =:"
_ESCAPE_LETTERS = {"\n": "n", "\r": "r", "\t": "t"}


@dataclass(frozen=True, kw_only=True)
class Secret:
    """A key that this process replaces with `<not stored>`, however it is escaped."""

    setting: str
    """The setting or variable that it comes from, for messages."""
    text: str
    before: str = ""
    """The text that must come before it, if it could also be an ordinary word."""
    after: str = ""
    """The text that must follow it, in the same case."""
    in_prompts: bool = True
    """Whether it is also replaced in what the model is sent."""

    def __repr__(self) -> str:
        return f"Secret({self.setting!r})"

    @functools.cached_property
    def anchor(self) -> bytes:
        """A part that no escaping changes. Looking for it is far quicker than the pattern."""
        runs: list[bytes] = re.findall(rb"[A-Za-z0-9]*", _encoded(f"{self.before} {self.text}"))
        return max(runs, key=len)

    @functools.cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """The pattern that matches the key in any spelling. Its first group is what comes before the key."""
        # A quote or a backslash at its edge could be the JSON's own.
        text = _however_escaped(self.text.strip('\\"') or self.text)
        before = _however_escaped(self.before)
        after = _however_escaped(self.after)
        if self.before and not self.after:  # As in `A=b`, `export A="b"` and `{'A': 'b'}`.
            name = _however_escaped(self.before.rstrip(_SEPARATORS))
            before = f"{name}[{re.escape(_SEPARATORS)}]{{0,20}}"
            after = "[^A-Za-z0-9]|$"
        return re.compile(_encoded(f"({before}){text}(?={after})"))

    def replaced_in(self, data: bytes) -> bytes:
        """Return the bytes with this key replaced."""
        return self.pattern.sub(rb"\1" + HIDDEN.encode(), data) if self.anchor in data else data

    def replaced_in_json(self, data: bytes) -> bytes:
        """Return JSON with this key replaced.

        A key of digits can be a part of any number, so it is replaced only in strings, which is slower.
        """
        if self.anchor not in data or self.text.strip(_IN_NUMBERS):
            return self.replaced_in(data)
        return _JSON_STRING.sub(lambda string: b'"' + self.replaced_in(string[1]) + string[2], data)


_known: tuple[Secret, ...] = ()
"""The keys to mask. The longest come first, as one may hold another."""
_shown: tuple[str, ...] = ()
_changing = threading.Lock()


def secrets_in(text: str, context: KeyContext, name: str, setting: str, *, reaches_agents: bool = True) -> list[Secret]:
    """Return what to replace in other texts, given a setting's own text.

    `reaches_agents` says that agents get the setting. If not, only a random key is kept out of prompts, as any other is
    there by chance.
    """
    secrets = []
    for key in keys_in(text, context, name):
        value = text[key.start : key.end]
        if key.reach is Reach.EVERYWHERE:
            # A program may print one line of a key that has several, or the key in a header without its scheme.
            inner_keys = (inner for inner in keys_in(value, KeyContext.FREE) if inner.reach is Reach.EVERYWHERE)
            for part in {value, *(value[inner.start : inner.end] for inner in inner_keys)}:
                secrets.append(Secret(setting=setting, text=part, in_prompts=reaches_agents or is_random(part)))
        elif key.reach is Reach.BY_ITS_NAME:
            secrets.append(
                Secret(setting=setting, text=value, before=key.before, after=key.after, in_prompts=reaches_agents)
            )
    return secrets


def hide(secrets: Iterable[Secret]) -> None:
    """Add to the keys that this process masks."""
    global _known
    with _changing:
        by_text = {(secret.text, secret.before, secret.in_prompts): secret for secret in (*secrets, *_known)}
        kept = (secret for secret in by_text.values() if not any(secret.text in text for text in _shown))
        _known = tuple(sorted(kept, key=lambda secret: -len(secret.text)))


def show(texts: Iterable[str]) -> None:
    """Stop masking what lies in these texts, which the user has said are no keys. This replaces the last call."""
    global _shown
    _shown = tuple(texts)
    hide([])


def known_secrets() -> tuple[Secret, ...]:
    """Return the keys that this process masks, for another process of the run to `hide`."""
    return _known


def shown_texts() -> tuple[str, ...]:
    """Return the texts that this process does not mask, for another process of the run to `show`."""
    return _shown


def hide_variables(variables: Mapping[str, str], source: str) -> None:
    """Mask the keys among variables that are passed on to a sandbox. `source` names where they come from."""
    for name, value in variables.items():
        secrets = secrets_in(value, KeyContext.VARIABLE, name, f"{name} of {source}")
        if secrets:
            hide(secrets)


def hide_environment() -> None:
    """Mask the providers' keys and our own in this process's environment.

    Only values with a key's name count. The rest was not written for the run, and is full of ids that are no keys.
    """
    secrets = []
    for name, value in os.environ.items():
        context = KeyContext.FREE if name.endswith("HEADERS") else KeyContext.NAMED
        secrets += secrets_in(value, context, name, f"the variable {name}", reaches_agents=False)
    hide(secrets)


def masked_bytes(data: bytes) -> bytes:
    """Return the bytes with every known key replaced."""
    for secret in _known:
        data = secret.replaced_in(data)
    return _without_own_keys(data)


def masked(text: str) -> str:
    """Return the text with every known key replaced."""
    return masked_bytes(_encoded(text)).decode(errors="surrogatepass")


def masked_record(record: R) -> R:
    """Return a record with every known key replaced in its strings."""
    encoded = msgspec.json.encode(record)
    cleaned = encoded
    for secret in _known:
        cleaned = secret.replaced_in_json(cleaned)
    cleaned = _without_own_keys(cleaned)
    return record if cleaned == encoded else msgspec.json.decode(cleaned, type=type(record))


def masked_request(body: bytes) -> tuple[bytes, list[str]]:
    """Return the JSON body of a model call without keys, and the settings whose keys it held."""
    settings = []
    for secret in _known:
        if not secret.in_prompts:
            continue
        cleaned = secret.replaced_in_json(body)
        if cleaned != body:
            settings.append(secret.setting)
            body = cleaned
    return _without_own_keys(body), settings


def _without_own_keys(data: bytes) -> bytes:
    return _OWN_KEY.sub(HIDDEN.encode(), data) if b"lr-" in data else data


def _however_escaped(text: str) -> str:
    """Return a pattern for the text as it is, in a URL, or in JSON, which may itself lie in JSON."""
    parts = []
    for character in text:
        if character.isascii() and character.isalnum():
            parts.append(character)
            continue
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        forms = [
            rf"\\{{0,15}}{re.escape(character)}",
            "".join(rf"\\{{1,15}}u(?i:{unit})" for unit in units),
            "".join(f"%(?i:{byte:02x})" for byte in _encoded(character)),
        ]
        if character in _ESCAPE_LETTERS:
            forms.append(rf"\\{{1,15}}{_ESCAPE_LETTERS[character]}")
        parts.append(f"(?:{'|'.join(forms)})")
    return "".join(parts)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
