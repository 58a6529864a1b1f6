"""Every table, kind and key of a config, found by walking the pydantic classes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import annotated_types
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from longrein.config.base import IdentifiedBy, Mark
from longrein.config.fields import marks_of
from longrein.config.overrides import alternatives
from longrein.config.plugins import Plugin
from longrein.orchestrator.commands.replay import ReplayConfig
from longrein.orchestrator.commands.supervised import SupervisedConfig
from longrein.orchestrator.config import RunConfig
from longrein.tinker.serve import TinkerConfig
from scripts.manual import markdown

_COMMANDS: dict[str, type[BaseModel]] = {
    "train": RunConfig,
    "sft": SupervisedConfig,
    "replay": ReplayConfig,
    "tinker": TinkerConfig,
}
"""The class of each command's config. `eval` has that of `train`, and `reward` that of `sft`."""
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", SecretStr: "string", Path: "path"}


@dataclass(kw_only=True)
class ConfigTable:
    """One class of table, under the first key that has it."""

    command: str
    key: str
    """The dotted key of the table. It is empty at the top of a config."""
    kind: str | None = None
    """The name of the kind, if this is one of an extension point's."""
    config_class: type[BaseModel]
    description: str
    fields: dict[str, FieldInfo] = field(default_factory=dict)
    """Its keys. For a kind, those that it has on top of its extension point's or with another default."""

    @property
    def name(self) -> str:
        """The words that tell it from every other, such as "train tasks swebench"."""
        return " ".join(word for word in (self.command, self.key, self.kind) if word)

    @property
    def anchor(self) -> str:
        return self.name.removeprefix("train ").replace(" ", "-").replace(".", "-").replace("+", "p").lower()

    @property
    def title(self) -> str:
        if self.kind:
            return f'`kind = "{self.kind}"`'
        return f"`[{self.key}]`" if self.key else f"`longrein {self.command}`"


def config_tables() -> list[ConfigTable]:
    """Return every table, with each one's kinds after it and then the tables inside them."""
    seen: set[type[BaseModel]] = set()
    tables: list[ConfigTable] = []
    for command, config_class in _COMMANDS.items():
        tables += _walk(config_class, command, "", seen)
    return tables


def _walk(config_class: type[BaseModel], command: str, key: str, seen: set[type[BaseModel]]) -> Iterator[ConfigTable]:
    config_class.model_rebuild()
    description = markdown.own_docstring(config_class)
    table = ConfigTable(command=command, key=key, config_class=config_class, description=description)
    table.fields = dict(config_class.model_fields)
    tables = [table, *_kinds_of(table)]
    yield from tables

    # All are claimed before any is entered, so that `[tasks]` is not first found as `[eval.tasks]`.
    inner_tables = []
    for outer in tables:
        for name, info in outer.fields.items():
            for inner_key, inner_class in _tables_in(info.annotation, f"{key}.{name}".removeprefix(".")):
                if inner_class not in seen:
                    seen.add(inner_class)
                    inner_tables.append((inner_key, inner_class))
    for inner_key, inner_class in inner_tables:
        yield from _walk(inner_class, command, inner_key, seen)


def _kinds_of(table: ConfigTable) -> Iterator[ConfigTable]:
    base = table.config_class
    if not (issubclass(base, Plugin) and base.is_extension_point()):
        return
    for entry in sorted(entry_points(group=base.entry_points), key=lambda entry: entry.name):
        kind_class = base.chosen_class(entry.name)
        kind_class.model_rebuild()
        yield ConfigTable(
            command=table.command,
            key=table.key,
            kind=entry.name,
            config_class=kind_class,
            description=markdown.own_docstring(entry.load()),
            fields={
                name: info
                for name, info in kind_class.model_fields.items()
                if name not in base.model_fields or info.default != base.model_fields[name].default
            },
        )


def _tables_in(annotation: Any, key: str) -> Iterator[tuple[str, type[BaseModel]]]:
    for member in alternatives(annotation):
        if _is_table(member):
            yield key, member
        elif get_origin(member) is dict:
            yield from _tables_in(get_args(member)[1], f"{key}.NAME")
        elif get_origin(member) in (list, tuple):
            yield from _tables_in(get_args(member)[0], key)


def _is_table(member: Any) -> bool:
    return isinstance(member, type) and issubclass(member, BaseModel)


def default_of(table: ConfigTable, name: str) -> str:
    """Return a key's default as JSON, or else "required", or nothing if it is unset or an empty table or list."""
    info = table.fields[name]
    if name == "kind" and issubclass(table.config_class, Plugin):
        return json.dumps(table.config_class.default_kind)
    if info.is_required():
        return "required"
    default = info.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        default = default.model_dump(exclude_defaults=True)
    default = to_jsonable_python(default)
    return "" if default in (None, {}, []) else json.dumps(default)


def meaning_of(config_class: type[BaseModel], name: str) -> str:
    """Return a field's docstring. A subclass that only gives it another default need not repeat that."""
    for base in _classes_with(config_class, name):
        description = base.model_fields[name].description
        if description:
            return description
    return ""


def _classes_with(config_class: type[BaseModel], name: str) -> list[type[BaseModel]]:
    models = (base for base in config_class.__mro__ if issubclass(base, BaseModel) and base is not BaseModel)
    return [base for base in models if name in base.model_fields]


def config_page() -> str:
    """Return the reference of every table. Keys that several tables get from one class are described at the first."""
    tables = config_tables()
    links = {table.config_class: f"[{table.title}](#{table.anchor})" for table in tables if not table.kind}
    described: dict[tuple[str, str, str], ConfigTable] = {}
    parts = []
    for table in tables:
        parts += [f"{_heading_marks(table)} {table.title} {{ #{table.anchor} }}", table.description]
        rows = []
        repeated: dict[str, list[str]] = {}
        for name in table.fields:
            row = _row(table, name, links)
            first = described.setdefault((_declaring_class(table, name), name, str(row)), table)
            if first is table or name == "kind":
                rows.append(row)
            else:
                repeated.setdefault(f"[{first.title}](#{first.anchor})", []).append(f"`{name}`")
        if rows:
            parts.append(markdown.table(["key", "type", "default", "meaning"], rows))
        parts += [f"It has these keys of {link}: {', '.join(names)}." for link, names in repeated.items()]
    return "\n\n".join(parts)


def _heading_marks(table: ConfigTable) -> str:
    if table.kind:
        return "####"
    return "###" if table.key else "##"


def _declaring_class(table: ConfigTable, name: str) -> str:
    return _classes_with(table.config_class, name)[-1].__qualname__


def _row(table: ConfigTable, name: str, links: dict[type[BaseModel], str]) -> list[str]:
    info = table.fields[name]
    default = default_of(table, name)
    if default not in ("", "required"):
        default = f"`{default}`"
    meaning = meaning_of(table.config_class, name)
    for mark in marks_of(table.config_class, name):
        if mark is Mark.RUN_IDENTITY:
            meaning += " *It cannot change when the run is resumed.*"
            break
        if isinstance(mark, IdentifiedBy):
            keys = " and ".join(f"`{key}`" for key in mark.keys)
            meaning += f" *Its {keys} cannot change when the run is resumed.*"
            break
    return [f"`{name}`", _type_in_words(info.annotation, links) + _bounds(info), default, meaning]


def _type_in_words(annotation: Any, links: dict[type[BaseModel], str]) -> str:
    """Word a type as TOML has it. TOML has no null, so None is left out of a union."""
    words = [_member_in_words(member, links) for member in alternatives(annotation) if member is not type(None)]
    return " or ".join(dict.fromkeys(words))


def _member_in_words(member: Any, links: dict[type[BaseModel], str]) -> str:
    origin = get_origin(member)
    arguments = get_args(member)
    if _is_table(member):
        return links[member]
    if origin is Literal:
        return " or ".join(f"`{json.dumps(choice)}`" for choice in arguments)
    if origin is dict:
        values = _type_in_words(arguments[1], links)
        return "table" if values == "any" else f"table of {values}"
    if origin is tuple and Ellipsis not in arguments:
        return f"[{', '.join(_type_in_words(argument, links) for argument in arguments)}]"
    if origin in (list, tuple):
        return f"list of {_type_in_words(arguments[0], links)}"
    return _TYPE_NAMES.get(member, "any")


def _bounds(info: FieldInfo) -> str:
    constraints = list(info.metadata)
    if type(None) in get_args(info.annotation):  # Such as `PositiveInt | None`, whose bound is inside the union.
        for member in get_args(info.annotation):
            constraints += getattr(member, "__metadata__", ())
    bounds = []
    for constraint in constraints:
        match constraint:
            case annotated_types.Gt(gt=limit):
                bounds.insert(0, f">\N{NO-BREAK SPACE}{limit}")
            case annotated_types.Ge(ge=limit):
                bounds.insert(0, f"≥\N{NO-BREAK SPACE}{limit}")
            case annotated_types.Lt(lt=limit):
                bounds.append(f"<\N{NO-BREAK SPACE}{limit}")
            case annotated_types.Le(le=limit):
                bounds.append(f"≤\N{NO-BREAK SPACE}{limit}")
    return f" {', '.join(bounds)}" if bounds else ""


def preset_names() -> list[str]:
    """Return the names that `trainer.preset` takes."""
    return sorted(entry_points(group="longrein.presets").names)
