"""Applying `key=value` arguments to a config's table, before it is validated.

A shell takes the quotes off a value, so `harness.version=1.10` and `trainer.learning_rate=1.10` look alike. The type of
the field decides: a field that holds text keeps what was typed, and any other reads it as TOML.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, SecretBytes, SecretStr

from longrein.config.base import FromCommandLine
from longrein.config.plugins import Plugin
from longrein.config.redaction import without_keys
from longrein.types.errors import LongreinError

_TEXT_TYPES = (str, Path, SecretStr, SecretBytes)
_TYPES_THAT_TAKE = {
    bool: (bool,),
    int: (int, float),
    float: (float,),
    list: (list, tuple, set, frozenset),
    dict: (dict, BaseModel),
}
"""For each type of TOML value, the types of field that can take it."""


@dataclass(frozen=True, kw_only=True)
class _Override:
    names: list[str]
    """The parts of the dotted key."""
    text: str
    """The value as it was typed."""

    @classmethod
    def parse(cls, argument: str) -> Self:
        key, equals, text = argument.partition("=")
        names = key.strip().split(".")
        if not equals or not all(names):
            shown = without_keys(argument)
            raise LongreinError(f"{shown!r} is not an override. Write key=value, such as trainer.learning_rate=1e-5.")
        return cls(names=names, text=text)

    def as_toml(self) -> Any:
        try:
            return tomllib.loads(f"value = {self.text}")["value"]
        except tomllib.TOMLDecodeError:
            return self.text  # A shell has taken the quotes off, or there were none.


def with_overrides(
    table: dict[str, Any], arguments: Sequence[str], config_class: type[BaseModel], folder: Path
) -> dict[str, Any]:
    """Return a copy of the table with each `key=value` argument applied in turn.

    `folder` is where the table's relative paths start, which is needed to find a plugin's class.
    """
    overrides = [_Override.parse(argument) for argument in arguments]

    # A field's type depends on its table's `kind`, which a later argument may still set.
    with_final_kinds = table
    for override in overrides:
        with_final_kinds = _with_value(with_final_kinds, override, override.as_toml())

    for override in overrides:
        value = override.as_toml()
        if not isinstance(value, str):
            field_types = _types_at(config_class, with_final_kinds, override.names, folder)
            if any(map(_is_text, field_types)) and not any(_takes(field_type, value) for field_type in field_types):
                value = override.text
        table = _with_value(table, override, value)
    return table


def _with_value(table: dict[str, Any], override: _Override, value: Any) -> dict[str, Any]:
    *parents, last = override.names
    copy = dict(table)
    inner = copy
    for name in parents:
        child = inner.get(name, {})
        if not isinstance(child, dict):
            key = ".".join(override.names)
            raise LongreinError(f"The override of {key} cannot be applied, as {name} is not a table.")
        inner[name] = dict(child)
        inner = inner[name]
    inner[last] = _from_command_line(value)
    return copy


def _from_command_line(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_command_line(item) for item in value]
    if isinstance(value, dict):
        return {key: _from_command_line(item) for key, item in value.items()}
    return FromCommandLine(value) if isinstance(value, str) else value


def _types_at(annotation: Any, value: Any, names: Sequence[str], folder: Path) -> list[Any]:
    """Return the types that the setting at `names` may have, under a value of this annotation.

    The list is empty for a key that is unknown. Validation reports that.
    """
    if not names:
        return alternatives(annotation)
    table = value if isinstance(value, dict) else {}
    name, *inner_names = names
    types = []
    for container in alternatives(annotation):
        if get_origin(container) is dict:
            types += _types_at(get_args(container)[1], table.get(name), inner_names, folder)
        elif get_origin(container) is list:  # One table may stand for a list of them.
            types += _types_at(get_args(container)[0], table, names, folder)
        elif _is_subclass(container, BaseModel):
            field = _class_of_table(container, table, folder).model_fields.get(name)
            if field is not None:
                types += _types_at(field.annotation, table.get(name), inner_names, folder)
    return types


def _class_of_table(declared: type[BaseModel], table: dict[str, Any], folder: Path) -> type[BaseModel]:
    if not (issubclass(declared, Plugin) and declared.is_extension_point()):
        return declared
    try:
        return declared.chosen_class(declared.kind_in(table, folder))
    except ValueError:  # Validation reports it, with its key.
        return declared


def alternatives(annotation: Any) -> list[Any]:
    """Return the members of a union, or else the one type, without their `Annotated` parts."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in alternatives(argument)]
    return [annotation]


def _is_text(field_type: Any) -> bool:
    if get_origin(field_type) is Literal:
        return all(isinstance(choice, str) for choice in get_args(field_type))
    return _is_subclass(field_type, _TEXT_TYPES)


def _takes(field_type: Any, value: object) -> bool:
    if get_origin(field_type) is Literal:
        return value in get_args(field_type)
    return _is_subclass(get_origin(field_type) or field_type, _TYPES_THAT_TAKE.get(type(value), (type(value),)))


def _is_subclass(candidate: Any, classes: type | tuple[type, ...]) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, classes)
