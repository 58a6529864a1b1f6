"""Finding the settings of a config that carry a mark, such as `RunIdentity` or `Timeout`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from longrein.config.base import IdentifiedBy, Mark


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One field of a config or of a table inside it."""

    key: str
    """The dotted key, such as "trainer.lora.rank". The tables of a list all have the list's key."""
    value: Any
    marks: list[object]
    """What the field is annotated with, in its own class and in every base class that has the field."""


@dataclass(frozen=True)
class KeySet:
    """A set of dotted keys, in which the key of a table stands for every key under it too."""

    keys: frozenset[str]

    def __contains__(self, key: str) -> bool:
        return key in self.keys or any(key.startswith(f"{table}.") for table in self.keys)


def settings_in(value: object, prefix: str = "") -> Iterator[Setting]:
    """Yield every field of a config and of the tables inside it, including the fields that are None."""
    if isinstance(value, BaseModel):
        for name, item in value:
            yield Setting(key=prefix + name, value=item, marks=marks_of(type(value), name))
            yield from settings_in(item, f"{prefix}{name}.")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from settings_in(item, f"{prefix}{name}.")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from settings_in(item, prefix)


def marks_of(config_class: type[BaseModel], name: str) -> list[object]:
    """Return a field's annotations. A subclass that redeclares a field, as for another default, keeps them."""
    marks: list[object] = []
    for base in config_class.__mro__:
        if issubclass(base, BaseModel) and base is not BaseModel and name in base.model_fields:
            field = base.model_fields[name]
            marks += field.metadata
            marks += _inner_marks(field.annotation)
    return marks


def _inner_marks(annotation: object) -> Iterator[object]:
    """Yield the annotations inside a type, such as that of the `ConfigPath` in `list[ConfigPath] | None`."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        yield from arguments[1:]
        arguments = arguments[:1]
    for argument in arguments:
        yield from _inner_marks(argument)


def keys_marked(config: BaseModel, mark: Mark) -> KeySet:
    """Return the keys of the config's settings that carry this mark."""
    return KeySet(frozenset(setting.key for setting in settings_in(config) if mark in setting.marks))


def identity_keys(config: BaseModel) -> KeySet:
    """Return the keys that make a run this run, and so cannot change when it is resumed."""
    keys = set(keys_marked(config, Mark.RUN_IDENTITY).keys)
    for setting in settings_in(config):
        for mark in setting.marks:
            if isinstance(mark, IdentifiedBy):
                keys.update(f"{setting.key}.{name}" for name in mark.keys)
    return KeySet(frozenset(keys))


def longest_timeout(config: BaseModel) -> float:
    """Return the largest of the config's `Timeout` settings in seconds, or 0 if it has none."""
    timeouts = [setting.value for setting in settings_in(config) if Mark.TIMEOUT in setting.marks]
    return max((seconds for seconds in timeouts if seconds is not None), default=0.0)


def named_files(config: BaseModel) -> set[Path]:
    """Return the paths in the config's `ConfigPath` and `NamesFile` settings, which include each plugin's `kind`."""
    paths: set[Path] = set()
    for setting in settings_in(config):
        if Mark.NAMES_FILE in setting.marks:
            paths.update(_paths_in(setting.value))
    return paths


def path_in(text: str) -> Path | None:
    """Return the path in "/path", "@/path" or "/path.py:attribute", or None if the text is none of those."""
    module, _, _ = text.rpartition(":")
    path = Path(module if module.endswith(".py") else text.removeprefix("@"))
    return path if path.is_absolute() else None


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _paths_in(item)
    elif isinstance(value, str | Path):
        path = path_in(str(value))
        if path is not None:
            yield path
