"""Digests of tasks and verifiers by their contents, which are the same in any process and wherever a project is."""

import copyreg
import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash
from pydantic import BaseModel

from longrein.runtime.private_files import files_under
from longrein.sandboxes.spec import SandboxSpec

_SCALARS = frozenset({type(None), bool, int, float, complex})
_CODE_NAME = re.compile(r"/.*\.py:\w+")
_MOST_REMEMBERED = 100_000
_DEEPEST = 100
"""How far into an object to look. Only a library's internals nest deeper."""


def digest_of_texts(texts: Iterable[str]) -> str:
    """Return one digest of several texts, in their order."""
    return xxhash.xxh3_128_hexdigest("\0".join(texts).encode(errors="surrogatepass"))


class Digester:
    """A maker of digests of any objects.

    It walks through an object's fields, reads the files that they point to, and notes the code that it meets.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        """Make a digester. Where an object has one of a config's `paths` as text, its folders do not count."""
        self._short_paths = {path: "folder" if os.path.isdir(path) else Path(path).name for path in paths}  # noqa: PTH112
        self._code_files: set[Path] = set()
        self._file_digests: dict[Path, str] = {}
        self._remembered: dict[int, tuple[object, str]] = {}
        """The text of each object by its `id`, as tasks share objects. Each is held, so that no other gets its id."""

    def digest(self, value: object) -> str:
        """Return a digest that only an equal object has."""
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.clear()
        return digest_of_texts([self._text(value, 0)])

    def take_code_files(self) -> set[Path]:
        """Return the files that define the classes and functions which it has met since the last call."""
        files = self._code_files
        self._code_files = set()
        self._remembered.clear()
        return files

    def path_digest(self, path: Path) -> str:
        """Return the digest of a file's bytes, or of the names and bytes of a folder's files."""
        try:
            if not path.is_dir():
                return self._file_digest(path) if path.is_file() else "missing"
            files = files_under(path)
            return digest_of_texts(f"{file.relative_to(path)}:{self._file_digest(file)}" for file in files)
        except OSError:
            return "unreadable"

    def code_digest(self, path: Path) -> str:
        """Return the digest of a file, or of the Python files of a package."""
        if not path.is_dir():
            return self.path_digest(path)
        return digest_of_texts(self.path_digest(file) for file in sorted(path.rglob("*.py")))

    def _file_digest(self, path: Path) -> str:
        if path not in self._file_digests:
            digest = xxhash.xxh3_128()
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
            self._file_digests[path] = digest.hexdigest()
        return self._file_digests[path]

    def _text(self, value: Any, depth: int) -> str:
        """Return a text that only an equal value has."""
        kind = type(value)
        if kind is str:
            value = self._without_place(value)
            return f"{len(value)}:{value}"
        if kind in _SCALARS:
            return str(value)
        if id(value) in self._remembered:
            return self._remembered[id(value)][1]
        if depth > _DEEPEST:
            return "too deep"
        self._remembered[id(value)] = value, "cycle"
        text = f"#{digest_of_texts(self._parts(value, depth + 1))}"
        self._remembered[id(value)] = value, text
        return text

    def _without_place(self, text: str) -> str:
        if text.startswith("/"):
            return Path(text).name if _CODE_NAME.fullmatch(text) else self._short_paths.get(text, text)
        if text.startswith('{"'):  # Settings that travel to another process.
            for path, short in self._short_paths.items():
                text = text.replace(f'"{path}"', f'"{short}"')
        return text

    def _parts(self, value: Any, depth: int) -> list[str]:
        kind = type(value)
        if kind is dict:
            return sorted([f"{self._text(key, depth)}={self._text(item, depth)}" for key, item in value.items()])
        if kind is list or kind is tuple:
            return ["list", *[self._text(item, depth) for item in value]]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(self._text(item, depth) for item in value)]
        if isinstance(value, bytes):
            return [kind.__name__, xxhash.xxh3_128_hexdigest(value)]
        if isinstance(value, Path):
            return ["path", self.path_digest(value)]
        if isinstance(value, ModuleType):
            self._note_code(value)
            return ["module", value.__name__]
        if isinstance(value, type):
            return [value.__qualname__, self._text(self._class_state(value), depth)]
        if isinstance(value, FunctionType):
            return [value.__qualname__, self._text(self._function_state(value), depth)]
        return [self._text(kind, depth), self._text(_state(value), depth)]

    def _class_state(self, kind: type) -> object:
        """Return what stands for a class's code: nothing if it has a file, or its members if it is a notebook's."""
        members = []
        for base in kind.__mro__:
            has_file = self._note_code(sys.modules.get(base.__module__))
            if not has_file and base.__module__ == "__main__":
                defined = vars(base).items()
                members.append({name: item for name, item in defined if inspect.isfunction(item) or name[0] != "_"})
        return members

    def _function_state(self, function: FunctionType) -> object:
        code = function.__code__
        captured = [_cell_value(cell) for cell in function.__closure__ or ()]
        arguments = [function.__defaults__, function.__kwdefaults__, captured]
        file = function.__globals__.get("__file__")
        if file:
            self._code_files.add(Path(file))
            line = code.co_firstlineno if function.__name__ == "<lambda>" else None  # Lambdas share one name.
            return line, arguments
        used_globals = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
        return code, used_globals, arguments

    def _note_code(self, module: ModuleType | None) -> bool:
        """Note a module's file, and return whether it has one."""
        file = getattr(module, "__file__", None)
        if file:
            self._code_files.add(Path(file))
        return bool(file)


def _state(value: Any) -> object:
    """Return what tells an object from others of its class."""
    if isinstance(value, SandboxSpec) and value.mounts:  # They can be as large as a Python environment.
        return _set_fields(value) | {"mounts": [Path(mount).name for mount in value.mounts]}
    if dataclasses.is_dataclass(value):
        return _set_fields(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    if wrapped:
        return wrapped
    return _pickled_state(value)


def _pickled_state(value: Any) -> object:
    """Return what pickle would keep of an object."""
    reduce = copyreg.dispatch_table.get(type(value), lambda value: value.__reduce_ex__(4))
    try:
        reduced = reduce(value)
    except Exception:  # noqa: BLE001  # Locks, sockets and the like refuse, each with an error of its own.
        return getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return reduced[1:3], [list(items or ()) for items in reduced[3:5]]


def _set_fields(value: Any) -> dict[str, object]:
    """Return a dataclass's fields that are not at their defaults."""
    fields = {}
    kind: type = type(value)
    for name, default in _defaults(kind):
        item = getattr(value, name, default)
        if item is not default:
            fields[name] = item
    return fields


@functools.cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    return [(field.name, field.default) for field in dataclasses.fields(kind) if field.compare]


def _cell_value(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
