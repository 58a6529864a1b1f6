"""How every extension is found: a name in the entry points `longrein.<kind>`, or "module:attribute"."""

import functools
import importlib
import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from pydantic import ValidationInfo, ValidatorFunctionWrapHandler, model_validator

from longrein.config.base import Config, folder_of
from longrein.types.errors import LongreinError, suggest


class Plugin(Config):
    """A config table whose `kind` picks the subclass that validates it and does the work."""

    entry_points: ClassVar[str]
    default_kind: ClassVar[str]

    kind: str = ""

    @model_validator(mode="wrap")
    @classmethod
    def _pick_subclass(cls, table: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if "entry_points" not in vars(cls) or not isinstance(table, dict):
            return handler(table)
        kind = table.get("kind", cls.default_kind)
        if not isinstance(kind, str):
            raise ValueError(f"kind must be a name in quotes, not {kind!r}")
        kind = anchored(kind, folder_of(kind, info))
        try:
            chosen = cls.class_for(kind, find(cls.entry_points, kind))
        except LongreinError as error:
            raise ValueError(str(error)) from error
        if missing := sorted(getattr(chosen, "__abstractmethods__", ())):
            raise ValueError(f"{kind!r} must define {', '.join(missing)}")
        return chosen.model_validate({**table, "kind": kind}, context=info.context)

    @classmethod
    def class_for(cls, kind: str, found: Any) -> Any:
        """The class that validates the table, given what its kind names."""
        if not (isinstance(found, type) and issubclass(found, cls)):
            raise ValueError(f"{kind!r} must be a subclass of longrein.{cls.__name__}")
        return found


def find(group: str, name: str) -> Any:
    if ":" in name:
        return load_attribute(name)
    registered = entry_points(group=group)
    if name not in registered.names:
        raise LongreinError(
            f"unknown kind {name!r}. {suggest(name, list(registered.names))} "
            'Your own is named "module:attribute" or "file.py:attribute".'
        )
    return load_attribute(registered[name].value)


def anchored(name: str, folder: Path) -> str:
    """Makes the file in "file.py:attribute" absolute, so that the name means the same in any process."""
    source, _, attribute = name.rpartition(":")
    return f"{(folder / source).resolve()}:{attribute}" if source.endswith(".py") else name


def load_attribute(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise LongreinError(f'{name!r} must have the form "module:attribute" or "file.py:attribute".')
    try:
        module = load_file(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:  # Importing runs someone's code, which can raise anything.
        raise LongreinError(f"cannot load {name!r}: {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        public = [key for key in vars(module) if not key.startswith("_")]
        raise LongreinError(f"{source} has no {attribute!r}. {suggest(attribute, public)}")
    return getattr(module, attribute)


@functools.cache
def load_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"longrein_plugin_{abs(hash(path))}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
