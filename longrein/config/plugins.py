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

from longrein.config.base import Config, FromCommandLine, NamesFile, config_folder
from longrein.types.errors import LongreinError, suggest


class Plugin(Config):
    """A config table whose `kind` picks the subclass that validates it.

    An extension point, such as `Harness` or `Loss`, is a subclass that sets `entry_points` and `default_kind`.
    Validating a table as that class gives an instance of the subclass that the table's `kind` names.
    """

    entry_points: ClassVar[str]
    """The group of entry points in which the names of kinds are looked up, such as "longrein.harnesses"."""
    default_kind: ClassVar[str]
    """The kind of a table that names none."""

    kind: NamesFile[str] = ""
    """Which implementation to use: a registered name, or your own as "module:attribute" or "file.py:attribute"."""

    @model_validator(mode="wrap")
    @classmethod
    def _pick_subclass(cls, table: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if not cls.is_extension_point() or not isinstance(table, dict):
            return handler(table)
        kind = cls.kind_in(table, config_folder(info))
        return cls.chosen_class(kind).model_validate({**table, "kind": kind}, context=info.context)

    @classmethod
    def is_extension_point(cls) -> bool:
        """Return whether this class has kinds, and is not itself one."""
        return "entry_points" in vars(cls)

    @classmethod
    def kind_in(cls, table: dict[str, Any], folder: Path) -> str:
        """Return the kind that a table names. If that is in a file, the file's path is made absolute."""
        kind = table.get("kind", cls.default_kind)
        if not isinstance(kind, str):
            raise ValueError(f"kind must be a name in quotes, not {kind!r}")
        return anchored(kind, Path() if isinstance(kind, FromCommandLine) else folder)

    @classmethod
    def chosen_class(cls, kind: str) -> "type[Plugin]":
        """Import the class that validates tables of this kind. Raises ValueError, for pydantic to add the key."""
        try:
            chosen: type[Plugin] = cls.class_for(kind, find(cls.entry_points, kind))
        except LongreinError as error:
            raise ValueError(str(error)) from error
        missing = sorted(chosen.__abstractmethods__)
        if missing:
            raise ValueError(f"{kind!r} must define {', '.join(missing)}")
        return chosen

    @classmethod
    def class_for(cls, kind: str, target: Any) -> Any:
        """Return the class that validates the table, given the object that its kind names.

        An extension point overrides this if a kind may also name something else, such as a function.
        """
        if not (isinstance(target, type) and issubclass(target, cls)):
            raise ValueError(f"{kind!r} must be a subclass of longrein.{cls.__name__}")
        return target


def find(group: str, name: str) -> Any:
    """Import the object that a kind names: an entry point of `group`, "module:attribute" or "file.py:attribute"."""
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
    """Make the file in "file.py:attribute" absolute, so that the name means the same in any process."""
    source, _, attribute = name.rpartition(":")
    return f"{(folder / source).resolve()}:{attribute}" if source.endswith(".py") else name


def load_attribute(name: str) -> Any:
    """Import the object that "module:attribute" or "file.py:attribute" names."""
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
    """Import a Python file by its path, once in each process."""
    spec = importlib.util.spec_from_file_location(f"longrein_plugin_{abs(hash(path))}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
