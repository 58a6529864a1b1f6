"""The files that a Python file's behaviour depends on: what it imports, and the data files beside it that it names."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from longrein.runtime.private_files import looks_private

_LONGREIN = Path(__file__).parents[2]
_LONGREIN_VERIFIERS = _LONGREIN / "tasks"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


def dependencies(code_files: Iterable[Path]) -> set[Path]:
    """Return these files and all that they lead to. An installed package is given as its folder, and not followed."""
    code_paths: set[Path] = set()
    visited: set[Path] = set()
    pending = list(code_files)
    while pending:
        file = pending.pop()
        if file in visited:
            continue
        visited.add(file)
        if file.is_relative_to(_LONGREIN):
            code_paths.add(_LONGREIN_VERIFIERS)
            pending += _references(file)  # A verifier of ours may call a benchmark's own grader.
        elif package := _installed_package(file):
            code_paths.add(package)
        elif not file.is_relative_to(_STANDARD_LIBRARY):
            code_paths.add(file)
            pending += _references(file)
    return code_paths


def _installed_package(file: Path) -> Path | None:
    for path in (file, *file.parents):
        if path.parent.name in _PACKAGE_FOLDERS:
            return path
    return None


def _references(file: Path) -> Iterator[Path]:
    """Yield the files that a file imports or names. Its source is read, so an import counts before it has run."""
    if file.suffix != ".py":
        return
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # Such a file imports nothing.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _absolute_import(alias.name.split("."), file)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                if not node.level:
                    yield from _absolute_import([*module, alias.name], file)
                elif node.level <= len(file.parents):
                    yield from _modules_under(file.parents[node.level - 1], [*module, alias.name])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _named_file(file.parent, node.value)


def _absolute_import(names: list[str], importer: Path) -> Iterator[Path]:
    if not importer.is_relative_to(_LONGREIN):
        yield from _modules_under(importer.parent, names)
    if names[0] in sys.stdlib_module_names:
        return
    if names[0] == _LONGREIN.name:
        yield _LONGREIN_VERIFIERS
        return
    try:
        spec = importlib.util.find_spec(names[0])
    except ValueError:  # It was loaded by hand, as `__main__` is.
        return
    if spec is None:
        return
    if spec.origin and spec.has_location:
        yield Path(spec.origin)
    for folder in spec.submodule_search_locations or ():
        yield from _modules_under(Path(folder), names[1:])


def _modules_under(folder: Path, names: list[str]) -> Iterator[Path]:
    """Yield the files that run when `a.b.c` is imported from this folder."""
    for name in names:
        candidates = (folder / f"{name}.py", folder / name / "__init__.py")
        yield from filter(Path.is_file, candidates)
        folder /= name


def _named_file(folder: Path, text: str) -> Iterator[Path]:
    """Yield the data file that a string such as "answers.json" names. A log is left out, as the code writes that."""
    path = folder / text
    # Unlike `Path.is_file`, this takes any text, however long.
    if path.suffix not in ("", ".log") and os.path.isfile(path) and not looks_private(path):  # noqa: PTH113
        yield path.resolve()
