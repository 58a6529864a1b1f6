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
from longrein.config.fields import keys_marked, marks_of
from longrein.redaction.key_patterns import HIDDEN, KeyContext, cut_out, keys_in
from longrein.redaction.masking import hide, hide_environment, secrets_in, show

_Location = tuple[str | int, ...]
"""The keys and list indexes that lead from the top of a config to a value."""
_PYDANTICS_STAND_IN = "**********"
"""What earlier releases stored for a plugin's `SecretStr`."""
_VARIABLE_TABLE = re.compile(r"(?i)(^|_)env$|headers$")
"""The names of tables of variables or headers, inside settings whose layout only another program knows."""
_FREE_TABLE = re.compile(r"(^|\.)(env|write|files|config|args|command|stdin|install)(\.|$)")
"""The keys that may hold secrets in a stored config. A viewer has no types to go by, as it imports no run's plugins."""
_TOKEN_KEY = secrets.token_bytes(16)


class SecretsConfig(Config):
    """Corrections to what Longrein takes for an API key or a password.

    What could be a key is left out of the stored config, and is masked in episodes and logs. A setting is named here by
    its dotted key, or by a part of that, such as a variable's name.
    """

    hide: list[str] = []
    """Settings that are keys, although they look ordinary."""
    show: list[str] = []
    """Settings, or variables of the command's own, that are no keys although they look it, such as a commit's hash."""


@dataclass(frozen=True, kw_only=True)
class _ConfigString:
    """One string of a config."""

    value: str
    location: _Location
    name: str
    """Its own key, or in a list the flag before it."""

    @property
    def setting(self) -> str:
        """Its dotted key, without list indexes."""
        return ".".join(step for step in self.location if isinstance(step, str))

    @property
    def flat_key(self) -> str:
        """Its key in `flat`, to which a list is one value."""
        names = []
        for step in self.location:
            if isinstance(step, int):
                break
            names.append(step)
        return ".".join(names)

    def is_named_by(self, names: list[str]) -> bool:
        return any(f".{name}." in f".{self.setting}." for name in names)


@dataclass(frozen=True, kw_only=True)
class Redacted:
    """A config as it may be stored, and what was taken out of it."""

    table: dict[str, Any]
    """The config, with `<not stored>` in place of each part that could be a key."""
    removed: dict[str, list[str]]
    """Those parts, by their settings' keys in `flat`."""
    uncertain: set[str]
    """The settings among them that need not be keys, so that a change of one may change a score."""


def redacted(config: BaseModel) -> Redacted:
    """Take everything that could be a key out of a config."""
    contexts = _KeyContexts(config)
    removed: dict[str, list[str]] = {}
    uncertain: set[str] = set()

    def redact(string: _ConfigString) -> str:
        context = contexts.of(string)
        if context is None:
            return string.value
        keys = keys_in(string.value, context, string.name)
        for key in keys:
            removed.setdefault(string.flat_key, []).append(string.value[key.start : key.end])
            if not key.certain:
                uncertain.add(string.flat_key)
        return cut_out(string.value, keys)

    table = _map_strings(table_of(config, exclude_none=True), redact)
    return Redacted(table=table, removed=removed, uncertain=uncertain)


def hide_keys_of(config: BaseModel) -> None:
    """Have this process mask the config's keys, and those in its own environment, wherever they show."""
    contexts = _KeyContexts(config)
    strings = _strings_in(table_of(config, exclude_none=True))
    shown_variables = [os.environ[name] for name in _secrets_table(config).show if name in os.environ]
    shown_settings = [string.value for string in strings if contexts.of(string) is None]
    show([*shown_variables, *shown_settings])
    hide_environment()

    for_agents = keys_marked(config, Mark.REACHES_AGENTS)
    for string in strings:
        context = contexts.of(string)
        if context is None:
            continue
        keys = secrets_in(
            string.value, context, string.name, string.setting, reaches_agents=string.setting in for_agents
        )
        if "verifier" in string.location:  # It may be the very answer that the agent is to find.
            keys = [replace(key, in_prompts=False) for key in keys]
        if keys:
            hide(keys)


def unknown_names(config: BaseModel) -> list[str]:
    """Return the entries of `[secrets]` that name no text of the config, nor for `show` a variable of our own."""
    table = _secrets_table(config)
    strings = _strings_in(table_of(config, exclude_none=True, exclude={"secrets"}))
    names = [*table.hide, *(name for name in table.show if name not in os.environ)]
    return [name for name in names if not any(string.is_named_by([name]) for string in strings)]


def stand_ins(table: dict[str, Any]) -> list[str]:
    """Return the settings of a stored config whose values were left out of it."""
    left_out = [
        string for string in _strings_in(table) if HIDDEN in string.value or string.value == _PYDANTICS_STAND_IN
    ]
    return list(dict.fromkeys(string.setting for string in left_out))


def without_keys(value: Any, setting: str = "") -> Any:
    """Redact a value whose type is not known, such as one that an earlier release stored. It errs towards hiding."""

    def redact(string: _ConfigString) -> str:
        return cut_out(string.value, keys_in(string.value, _free_context(string), string.name))

    location = tuple(setting.split("."))
    return _map_strings(value, redact, location, location[-1])


def comparable_settings(table: dict[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    """Return a stored config as a page may show it, given `run.settings()` and `run.secret_digests().digests`.

    The result maps each dotted key to its value: a number, a switch, a text or a list. Where that may be secret, it
    maps the key to `{"hidden": TOKEN}` instead. A token tells nothing of its value. Within one process, two runs have
    the same token if they have the same value. So list a setting as "differs" where its tokens differ.

    Two runs that were started by different users or on different machines can get different tokens for the same key.
    """
    settings = {}
    for key, value in flat(table):
        is_number = isinstance(value, int | float) and ".env." not in f".{key}"
        as_json = json.dumps(value, default=str)
        could_be_key = _FREE_TABLE.search(key) or HIDDEN in as_json or without_keys(value, key) != value
        if key in digests or (could_be_key and not is_number):  # The user may have put a key back in the file.
            token = hmac.digest(_TOKEN_KEY, f"{as_json} {digests.get(key)}".encode(), "sha256")
            value = {"hidden": token[:8].hex()}
        settings[key] = value
    return settings


def _secrets_table(config: BaseModel) -> SecretsConfig:
    tables = (value for _, value in config if isinstance(value, SecretsConfig))
    return next(tables, None) or SecretsConfig()


class _KeyContexts:
    """The `KeyContext` of each string of one config, from its fields' types and its `[secrets]` table."""

    def __init__(self, config: BaseModel) -> None:
        self._declared = dict(_declared_contexts(config, ()))
        self._secrets = _secrets_table(config)

    def of(self, string: _ConfigString) -> KeyContext | None:
        """Return a string's context, or None if `[secrets]` says that it is no key."""
        if string.is_named_by(self._secrets.hide):
            return KeyContext.SECRET
        if string.is_named_by(self._secrets.show):
            return None
        for length in range(len(string.location), 0, -1):
            context = self._declared.get(string.location[:length])
            if context is not None:
                return _free_context(string) if context is KeyContext.FREE else context
        return KeyContext.PLAIN


def _free_context(string: _ConfigString) -> KeyContext:
    """Tell a variable's or a header's value from the other text that is passed on to a program."""
    if len(string.location) < 2 or not isinstance(string.location[-1], str):
        return KeyContext.FREE
    table_name = str(string.location[-2])
    if table_name in ("write", "files"):  # Their keys are the names of files, which may be in capitals.
        return KeyContext.FREE
    is_variable = _VARIABLE_TABLE.search(table_name) or re.fullmatch(r"[A-Z][A-Z0-9_]+", string.name)
    return KeyContext.VARIABLE if is_variable else KeyContext.FREE


def _declared_contexts(value: Any, location: _Location) -> Iterator[tuple[_Location, KeyContext]]:
    """Yield what the types say. Each holds for all that lies under it, unless something further in says otherwise."""
    if isinstance(value, SecretStr | SecretBytes):
        yield location, KeyContext.SECRET
    elif isinstance(value, Path):
        yield location, KeyContext.PLAIN
    elif isinstance(value, BaseModel):
        for name, item in value:
            yield (*location, name), KeyContext.FREE if _may_hold_keys(type(value), name) else KeyContext.PLAIN
            yield from _declared_contexts(item, (*location, name))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _declared_contexts(item, (*location, name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _declared_contexts(item, (*location, index))


def _may_hold_keys(config_class: type[BaseModel], name: str) -> bool:
    """Return whether a field may hold keys. Ours are marked, but a plugin may do anything with those that it adds."""
    for base in config_class.__mro__:
        if base.__module__.startswith("longrein.") and issubclass(base, BaseModel) and name in base.model_fields:
            return Mark.MAY_HOLD_KEYS in marks_of(base, name)
    return True


def _strings_in(table: dict[str, Any]) -> list[_ConfigString]:
    strings: list[_ConfigString] = []
    _map_strings(table, strings.append)
    return strings


def _map_strings(value: Any, change: Callable[[_ConfigString], Any], location: _Location = (), name: str = "") -> Any:
    """Return a copy of a value in which each string is what `change` gives for it."""
    if isinstance(value, str):
        return change(_ConfigString(value=value, location=location, name=name))
    if isinstance(value, dict):
        return {key: _map_strings(item, change, (*location, key), str(key)) for key, item in value.items()}
    if isinstance(value, list):
        items = []
        item_name = name
        for index, item in enumerate(value):
            items.append(_map_strings(item, change, (*location, index), item_name))
            is_flag = isinstance(item, str) and item.startswith("--")
            item_name = item if is_flag else name
        return items
    return value
