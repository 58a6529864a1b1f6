"""Keeping keys out of a stored config. Which settings can hold one follows from their types."""

import hmac
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr

from longrein.config.base import Config, Mark, flat, table_of
from longrein.redaction.key_patterns import HIDDEN, KeyContext, cut_out, keys_in
from longrein.redaction.masking import hide, hide_environment, secrets_in, show

_Steps = tuple[str | int, ...]
_PYDANTICS_STAND_IN = "**********"
"""Earlier releases stored this for a plugin's `SecretStr`."""
_VARIABLE_TABLE = re.compile(r"(?i)(^|_)env$|headers$")
_FREE_TABLE = re.compile(r"(^|\.)(env|write|files|config|args|command|stdin|install)(\.|$)")
_FOR_AGENTS = ("harness", "tasks", "eval", "sandbox")
_TOKEN_KEY = secrets.token_bytes(16)


class SecretsConfig(Config):
    """The `[secrets]` table. A setting is named by its dotted key, or by a part of it such as a variable's name."""

    hide: list[str] = []
    """Settings that are keys, although they look ordinary."""
    show: list[str] = []
    """Settings, or variables of our own, that are no keys although they look like some, such as a commit's hash."""


@dataclass(frozen=True)
class _Text:
    """One string of a config."""

    value: str
    steps: _Steps
    name: str
    """Its own key, or in a list the flag before it."""

    @property
    def setting(self) -> str:
        return ".".join(step for step in self.steps if isinstance(step, str))

    @property
    def flat_key(self) -> str:
        """Its key in `flat`, to which a list is one value."""
        first_index = next((at for at, step in enumerate(self.steps) if isinstance(step, int)), len(self.steps))
        return ".".join(map(str, self.steps[:first_index]))

    def is_named_by(self, names: list[str]) -> bool:
        return any(f".{name}." in f".{self.setting}." for name in names)


@dataclass(frozen=True)
class Redacted:
    table: dict[str, Any]
    """The config, with `<not stored>` in place of each part that could be a key."""
    removed: dict[str, list[str]]
    """Those parts, by their settings' keys in `flat`."""
    uncertain: set[str]
    """The settings among them that need not be keys, so that a change of one may change a score."""


def redacted(config: BaseModel) -> Redacted:
    place_of = _places(config)
    removed: dict[str, list[str]] = {}
    uncertain: set[str] = set()

    def redact(text: _Text) -> str:
        place = place_of(text)
        if place is None:
            return text.value
        keys = keys_in(text.value, place, text.name)
        for key in keys:
            removed.setdefault(text.flat_key, []).append(text.value[key.start : key.end])
            if not key.certain:
                uncertain.add(text.flat_key)
        return cut_out(text.value, keys)

    return Redacted(_with_texts(table_of(config, exclude_none=True), redact), removed, uncertain)


def hide_keys_of(config: BaseModel) -> None:
    """Has this process replace the config's keys, and those in its own environment, wherever they show."""
    place_of = _places(config)
    texts = _texts_in(table_of(config, exclude_none=True))
    variables = [os.environ[name] for name in _chosen(config).show if name in os.environ]
    show([*variables, *(text.value for text in texts if place_of(text) is None)])
    hide_environment()
    for text in texts:
        if place := place_of(text):
            found = secrets_in(text.value, place, text.name, text.setting, given=text.steps[0] in _FOR_AGENTS)
            if "verifier" in text.steps:  # It may be the very answer that the agent is to find.
                found = [replace(secret, in_prompts=False) for secret in found]
            if found:
                hide(found)


def unknown_names(config: BaseModel) -> list[str]:
    """The entries of `[secrets]` that name no text of the config, nor for `show` a variable of our own."""
    chosen = _chosen(config)
    texts = [text for text in _texts_in(table_of(config, exclude_none=True)) if text.steps[0] != "secrets"]
    names = [*chosen.hide, *(name for name in chosen.show if name not in os.environ)]
    return [name for name in names if not any(text.is_named_by([name]) for text in texts)]


def stand_ins(table: dict[str, Any]) -> list[str]:
    """The settings of a stored config whose values were left out of it."""
    texts = _texts_in(table)
    return list(dict.fromkeys(t.setting for t in texts if HIDDEN in t.value or t.value == _PYDANTICS_STAND_IN))


def without_keys(value: Any, setting: str = "") -> Any:
    """For a value whose type is not known, such as one that an earlier release stored. It errs towards hiding."""

    def redact(text: _Text) -> str:
        return cut_out(text.value, keys_in(text.value, _free_place(text), text.name))

    steps = tuple(setting.split("."))
    return _with_texts(value, redact, steps, steps[-1])


def comparable_settings(table: dict[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    """A stored config as a page may show it, given `run.settings()` and `run.secret_digests().digests`.

    The result maps each dotted key to its value: a number, a switch, a text or a list. Where that may be secret, it
    maps the key to `{"hidden": TOKEN}` instead. A token tells nothing of its value. Within one process, two runs have
    the same token if they have the same value. So list a setting as "differs" where its tokens differ.

    Two runs that were started by different users or on different machines can get different tokens for the same key.
    """
    settings = {}
    for key, value in flat(table):
        is_number = isinstance(value, int | float) and ".env." not in f".{key}"
        spelled = json.dumps(value, default=str)
        could_be_key = _FREE_TABLE.search(key) or HIDDEN in spelled or without_keys(value, key) != value
        if key in digests or (could_be_key and not is_number):  # The user may have put a key back in the file.
            token = hmac.digest(_TOKEN_KEY, f"{spelled} {digests.get(key)}".encode(), "sha256")
            value = {"hidden": token[:8].hex()}
        settings[key] = value
    return settings


def _chosen(config: BaseModel) -> SecretsConfig:
    return getattr(config, "secrets", None) or SecretsConfig()


def _places(config: BaseModel) -> Callable[[_Text], KeyContext | None]:
    """Gives the place of each of the config's texts, or None for one that `[secrets]` says is no key."""
    declared = dict(_declared_places(config, ()))
    chosen = _chosen(config)

    def place_of(text: _Text) -> KeyContext | None:
        if text.is_named_by(chosen.hide):
            return KeyContext.SECRET
        if text.is_named_by(chosen.show):
            return None
        inner_first = (text.steps[:length] for length in range(len(text.steps), 0, -1))
        place = next((declared[steps] for steps in inner_first if steps in declared), KeyContext.PLAIN)
        return _free_place(text) if place is KeyContext.FREE else place

    return place_of


def _free_place(text: _Text) -> KeyContext:
    in_table = len(text.steps) > 1 and isinstance(text.steps[-1], str)
    if in_table and (_VARIABLE_TABLE.search(str(text.steps[-2])) or re.fullmatch(r"[A-Z][A-Z0-9_]+", text.name)):
        return KeyContext.FREE if text.steps[-2] in ("write", "files") else KeyContext.VARIABLE
    return KeyContext.FREE


def _declared_places(value: Any, steps: _Steps) -> Iterator[tuple[_Steps, KeyContext]]:
    """What the types say. Each holds for all that lies under it, unless something further in says otherwise."""
    if isinstance(value, SecretStr | SecretBytes):
        yield steps, KeyContext.SECRET
    elif isinstance(value, Path):
        yield steps, KeyContext.PLAIN
    elif isinstance(value, BaseModel):
        for name, item in value:
            yield (*steps, name), KeyContext.FREE if _may_hold_keys(type(value), name) else KeyContext.PLAIN
            yield from _declared_places(item, (*steps, name))
    elif isinstance(value, dict | list | tuple):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _declared_places(item, (*steps, step))


def _may_hold_keys(model: type[BaseModel], name: str) -> bool:
    """Our own fields are marked. A plugin may do anything with those that it adds."""
    for base in model.__mro__:
        if base.__module__.startswith("longrein.") and issubclass(base, BaseModel) and name in base.model_fields:
            return Mark.MAY_HOLD_KEYS in base.model_fields[name].metadata
    return True


def _texts_in(table: dict[str, Any]) -> list[_Text]:
    texts: list[_Text] = []
    _with_texts(table, texts.append)
    return texts


def _with_texts(value: Any, change: Callable[[_Text], Any], steps: _Steps = (), name: str = "") -> Any:
    """A copy in which each string is what `change` gives for it."""
    if isinstance(value, dict):
        return {key: _with_texts(item, change, (*steps, key), str(key)) for key, item in value.items()}
    if isinstance(value, list):
        flags = ["", *(item if isinstance(item, str) and item.startswith("--") else "" for item in value)]
        return [_with_texts(item, change, (*steps, at), flags[at] or name) for at, item in enumerate(value)]
    return change(_Text(value, steps, name)) if isinstance(value, str) else value
