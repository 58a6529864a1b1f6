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


@dataclass(frozen=True)
class Secret:
    setting: str
    """Where it comes from, for messages."""
    text: str
    before: str = ""
    """If it could be an ordinary word: what must come before it, and `after` it."""
    after: str = ""
    in_prompts: bool = True

    def __repr__(self) -> str:
        return f"Secret({self.setting!r})"

    @functools.cached_property
    def anchor(self) -> bytes:
        """A part that no escaping changes. Looking for it is far quicker than the pattern."""
        runs: list[bytes] = re.findall(rb"[A-Za-z0-9]*", _encoded(f"{self.before} {self.text}"))
        return max(runs, key=len)

    @functools.cached_property
    def pattern(self) -> re.Pattern[bytes]:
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
        return self.pattern.sub(rb"\1" + HIDDEN.encode(), data) if self.anchor in data else data

    def replaced_in_json(self, data: bytes) -> bytes:
        """A key of digits can be a part of any number, so it is replaced only in strings, which is slower."""
        if self.anchor not in data or self.text.strip(_IN_NUMBERS):
            return self.replaced_in(data)
        return _JSON_STRING.sub(lambda string: b'"' + self.replaced_in(string[1]) + string[2], data)


_known: tuple[Secret, ...] = ()
"""The longest first, as one may hold another."""
_shown: tuple[str, ...] = ()
_changing = threading.Lock()


def secrets_in(text: str, place: KeyContext, name: str, setting: str, *, given: bool = True) -> list[Secret]:
    """What to replace in other texts, given a setting's own.

    `given` says that agents get the setting. If not, only a random key is kept out of prompts, as
    any other is there by chance.
    """
    secrets = []
    for key in keys_in(text, place, name):
        value = text[key.start : key.end]
        if key.reach is Reach.EVERYWHERE:
            # A program may print one line of a key that has several, or the key in a header without its scheme.
            inner = (each for each in keys_in(value, KeyContext.FREE) if each.reach is Reach.EVERYWHERE)
            parts = {value, *(value[each.start : each.end] for each in inner)}
            secrets += [Secret(setting, part, in_prompts=given or is_random(part)) for part in parts]
        elif key.reach is Reach.BY_ITS_NAME:
            secrets.append(Secret(setting, value, key.before, key.after, in_prompts=given))
    return secrets


def hide(secrets: Iterable[Secret]) -> None:
    global _known
    with _changing:
        by_text = {(each.text, each.before, each.in_prompts): each for each in (*secrets, *_known)}
        kept = (secret for secret in by_text.values() if not any(secret.text in text for text in _shown))
        _known = tuple(sorted(kept, key=lambda secret: -len(secret.text)))


def show(texts: Iterable[str]) -> None:
    """Stops hiding what lies in these texts, which the user has said are no keys. It replaces the last call."""
    global _shown
    _shown = tuple(texts)
    hide([])


def known_secrets() -> tuple[Secret, ...]:
    """For another process of the run to `hide`."""
    return _known


def shown_texts() -> tuple[str, ...]:
    """For another process of the run to `show`."""
    return _shown


def hide_variables(variables: Mapping[str, str], source: str) -> None:
    """For variables that are passed on to a sandbox."""
    for name, value in variables.items():
        if found := secrets_in(value, KeyContext.VARIABLE, name, f"{name} of {source}"):
            hide(found)


def hide_environment() -> None:
    """Providers' keys and our own. The rest of it was not written for the run, and is full of ids that are no keys."""
    secrets = []
    for name, value in os.environ.items():
        place = KeyContext.FREE if name.endswith("HEADERS") else KeyContext.NAMED
        secrets += secrets_in(value, place, name, f"the variable {name}", given=False)
    hide(secrets)


def masked_bytes(data: bytes) -> bytes:
    for secret in _known:
        data = secret.replaced_in(data)
    return _without_own_keys(data)


def masked(text: str) -> str:
    return masked_bytes(_encoded(text)).decode(errors="surrogatepass")


def masked_record(record: R) -> R:
    cleaned = encoded = msgspec.json.encode(record)
    for secret in _known:
        cleaned = secret.replaced_in_json(cleaned)
    cleaned = _without_own_keys(cleaned)
    return record if cleaned == encoded else msgspec.json.decode(cleaned, type=type(record))


def masked_request(body: bytes) -> tuple[bytes, list[str]]:
    """The JSON body of a model call, and the settings whose keys it held."""
    settings = []
    for secret in _known:
        if secret.in_prompts and (cleaned := secret.replaced_in_json(body)) != body:
            settings.append(secret.setting)
            body = cleaned
    return _without_own_keys(body), settings


def _without_own_keys(data: bytes) -> bytes:
    return _OWN_KEY.sub(HIDDEN.encode(), data) if b"lr-" in data else data


def _however_escaped(text: str) -> str:
    """A pattern for the text as it is, in a URL, or in JSON, which may itself lie in JSON."""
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
