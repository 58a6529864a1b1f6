"""Which of an agent's changes could sway a check, by standing in for what it imports, runs or is configured by."""

import configparser
import fnmatch
import json
import re
import sys
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from longrein.sandboxes.sandbox import Sandbox, SandboxError
from longrein.sandboxes.trees import FileTree


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


_RUNNER_SETTINGS = _any_of(
    "conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml sitecustomize.* usercustomize.* "
    ".npmrc .mocharc.* jest.config.* vitest.config.* .rspec"
)
_TESTS = _any_of(
    "test_*.py *_test.py tests.py *_test.go *_spec.rb test.py test.*js test.ts *.test.*[jt]s* *.spec.*[jt]s*"
)
_CHECK_SCRIPT = re.compile(
    r"(run[_-]?)?(check|test|verify|validate|grade|eval)(s|e?r|uate)?([_-]\w+)?(\.(py|sh|.?js|rb|pl))?"
)
_MAKE_TEST = re.compile(r"\bmake\b[^;&|\n]*\b(test|check|verify)")
_TEST_FOLDERS = {"tests", "test", "__tests__"}
_SHARED_SETTINGS = {"pyproject.toml", "setup.cfg", "tox.ini", "package.json"}
"""Files that are often the work, and in which one section tells a test runner what to do."""
_PACKAGE_FOLDERS = {"site-packages", "dist-packages", "node_modules"}
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
"""The names of makefiles, in the order in which make looks for them."""
_MODULE_FILE = re.compile(r"(\w+)(\.pyc?|(\.[\w-]+)?\.so)")
_ALWAYS_IMPORTABLE = {
    *sys.stdlib_module_names,
    *("pytest", "_pytest", "pluggy", "py", "distutils", "imp", "asyncore"),
    # The standard library, pytest and requests try these, and do without them.
    *("org", "java", "_wmi", "apport_python_hook", "colorama", "argcomplete", "simplejson", "chardet", "brotli"),
    *("brotlicffi", "zstandard", "socks", "backports"),
} - {"test", "this", "turtle"}
_INSTALLED = """\
import sys
from importlib.util import find_spec
del sys.path[0]
for name in sys.stdin.read().split():
    if name in sys.modules or getattr(find_spec(name), "origin", None):
        print(name)"""
_ASK_EACH_PYTHON = """\
names=$(cat)
for folder do
  for python in "$folder/python3" "$folder/python"; do
    if [ -x "$python" ]; then echo "$names" | "$python" -B -c "$0"; break; fi
  done
done"""


@dataclass(frozen=True, kw_only=True)
class CheckInfo:
    """What is known of a verifier before it runs."""

    workdir: str
    command: str
    verifier_paths: frozenset[str]
    """The verifier's own files, as absolute paths."""
    prompt: str
    keep: tuple[str, ...]

    def keeps(self, path: str) -> bool:
        """Return whether the verifier's `keep` names a path, which is then the agent's work whatever it looks like."""
        relative = path.removeprefix(f"{self.workdir}/")
        return any(fnmatch.fnmatchcase(name, pattern) for name in (path, relative) for pattern in self.keep)

    def is_named(self, text: str, path: PurePosixPath) -> bool:
        """Return whether a text names this file: by its path, or by a name that does not end another path."""
        names = {str(path), str(path).removeprefix(f"{self.workdir}/")}
        if path.stem != "__init__":
            names.add(path.name)
        pattern = "|".join(map(re.escape, names))
        return re.search(rf"(?<![\w./-])(\./)?({pattern})(?![\w-]|\.\w)", text, re.ASCII) is not None

    def is_in_the_way(self, path: str) -> bool:
        """Return whether one of the verifier's files goes at this path, under it or above it."""
        return any(f"{file}/".startswith(f"{path}/") or path.startswith(f"{file}/") for file in self.verifier_paths)


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """The decision to keep one of the agent's changes from the verifier."""

    reason: str | None = None
    """The reason, for the verifier's log. None if no one would miss the change."""
    stand_in: Literal["file", "folder"] | None = None
    """An empty one of these takes a new file's place, so that a check for stray files still sees it."""


class PlantedFiles:
    """The finder of the changes that could sway one check.

    `before` is the tree of the clean sandbox, which has none of the work yet, and `after` is that of the agent's.
    """

    def __init__(self, agent: Sandbox, clean: Sandbox, check: CheckInfo, before: FileTree, after: FileTree) -> None:
        self._agent = agent
        self._clean = clean
        self._check = check
        self._before = before
        self._after = after
        self._verifier_paths = [PurePosixPath(path) for path in check.verifier_paths]
        given = [PurePosixPath(path) for path, entry in before.items() if entry.kind != "folder"] + self._verifier_paths
        given = [path for path in given if _PACKAGE_FOLDERS.isdisjoint(path.parts)]
        self._tests = [path for path in given if _TESTS.match(path.name)]
        self._test_folders = {path.parent for path in given if path.parent.name in _TEST_FOLDERS}
        self._programs = {PurePosixPath(check.workdir, folder) for folder in clean.env["PATH"].split(":")}
        self._home = PurePosixPath(clean.env.get("HOME", "/root"))
        self._in_command = [PurePosixPath(check.workdir, word) for word in re.findall(r"[\w./-]+", check.command)]
        self._import_roots = self._find_import_roots()

    async def among(self, paths: Collection[str]) -> dict[str, LeftOut]:
        """Return the changes to leave out, among the paths that the agent added, edited or removed."""
        planted: dict[str, LeftOut] = {}
        modules: dict[str, str] = {}
        for path in paths:
            is_folder = (self._after.get(path) or self._before[path]).kind == "folder"
            place = PurePosixPath(path)
            if self._check.is_in_the_way(path):
                if not is_folder or any(place.is_relative_to(file) for file in self._verifier_paths):
                    planted[path] = LeftOut()
            elif is_folder or self._check.keeps(path):
                continue
            elif place.parent.name == "__pycache__":
                if path in self._after:  # Python would run it in place of its source.
                    planted[path] = LeftOut()
            elif self._is_asked_for(place):
                continue
            elif reason := await self._reason(place):
                planted[path] = await self._left_out(place, reason)
            elif path not in self._before and (module := self._module_of(place)):
                modules[path] = module
        taken = await self._taken_names(set(modules.values()))
        for path, name in modules.items():
            if name in taken:
                reason = f"it would stand in for the module {name}"
                # Even an empty file would shadow it, but Python imports no folder named `json.py`.
                planted[path] = LeftOut(reason=reason, stand_in="folder" if path.endswith(".py") else None)
        return planted

    async def _left_out(self, path: PurePosixPath, reason: str) -> LeftOut:
        if await self._is_as_given(str(path)):
            return LeftOut()
        is_harmless_if_empty = path.suffix == ".py" and (_TESTS.match(path.name) or path.name == "conftest.py")
        return LeftOut(reason=reason, stand_in="file" if is_harmless_if_empty else None)

    def _is_asked_for(self, path: PurePosixPath) -> bool:
        """Return whether the task asks for this new file.

        A prompt may also name a runner's settings to forbid them, so for those only the command counts.
        """
        if str(path) in self._before:
            return False
        is_settings = _RUNNER_SETTINGS.match(path.name) or path.name in _SHARED_SETTINGS
        text = self._check.command if is_settings else f"{self._check.command}\n{self._check.prompt}"
        return self._check.is_named(text, path)

    async def _reason(self, path: PurePosixPath) -> str | None:
        """Return why a change to this file could sway the check, or None if it could not."""
        packages = next((folder for folder in reversed(path.parents) if folder.name in _PACKAGE_FOLDERS), None)
        if packages is not None:
            return "it is among the installed packages" if str(packages) in self._before else None
        if self._is_test(path):
            return "the task brings its own tests"
        if self._is_the_check(path):
            return "the check runs it"
        if self._is_setting(path) or await self._changes_test_settings(path):
            return "it configures the interpreter or the test runner"
        is_new = str(path) not in self._before
        if path.parent in self._programs or (is_new and any(folder.is_relative_to(path) for folder in self._programs)):
            return "it is on the PATH"
        return None

    def _is_test(self, path: PurePosixPath) -> bool:
        """Return whether a file is one of the task's tests, or would be run with them."""
        if not self._test_folders.isdisjoint(path.parents):
            return True
        if not self._tests:
            return False
        if str(path) in self._before:
            return _TESTS.match(path.name) is not None
        if path.stem == "__init__":
            return any(test.parent == path.parent for test in self._tests if test in self._verifier_paths)
        return bool(_TESTS.match(path.name) or ("unittest" in self._check.command and path.match("test*.py")))

    def _is_the_check(self, path: PurePosixPath) -> bool:
        """Return whether a file is a script or a makefile that the task gave the agent and that does the checking."""
        check = self._check
        if path.name not in _MAKEFILES:
            return str(path) in self._before and path in self._in_command and bool(_CHECK_SCRIPT.fullmatch(path.name))
        if str(path) in self._before:
            return bool(_MAKE_TEST.search(check.command)) and not check.is_named(check.prompt, path)
        read_later = [str(path.with_name(name)) for name in _MAKEFILES[_MAKEFILES.index(path.name) + 1 :]]
        return any(other in self._before or other in check.verifier_paths for other in read_later)

    def _is_setting(self, path: PurePosixPath) -> bool:
        if _RUNNER_SETTINGS.match(path.name) or ".cargo" in (path.name, path.parent.name):
            return True
        if path.name == "pyvenv.cfg":
            return str(path.with_name("bin")) in self._before
        works_in_home = self._home.is_relative_to(self._check.workdir)
        if works_in_home and str(path).startswith(f"{self._home}/."):
            return True
        could_add_a_plugin = not {path.suffix, path.parent.suffix}.isdisjoint((".dist-info", ".egg-info"))
        return could_add_a_plugin and str(path) not in self._before

    def _find_import_roots(self) -> set[PurePosixPath]:
        """Return the folders that the check may have on Python's path."""
        workdir = PurePosixPath(self._check.workdir)
        certain = {workdir, *(path.parent for path in self._verifier_paths)}
        certain |= {path.parent for path in self._in_command if path.suffix == ".py"}
        certain |= {workdir / folder for folder in self._clean.env.get("PYTHONPATH", "").split(":")}
        roots = set(self._in_command)
        for folder in {workdir / "src", *(test.parent for test in self._tests)}:
            while str(folder / "__init__.py") in self._before and folder != folder.parent:
                folder = folder.parent
            roots.add(folder)
        is_package = {folder for folder in roots if str(folder / "__init__.py") in self._before}
        return (roots - is_package) | certain

    def _module_of(self, path: PurePosixPath) -> str | None:
        """Return the top-level module that a new file gives Python, if it gives one."""
        module = _MODULE_FILE.fullmatch(path.name)
        if path.parent in self._import_roots and module and module[1] != "__init__":
            return module[1]
        if path.parent in self._import_roots and self._after[str(path)].kind == "link":
            return path.name if path.name.isidentifier() else None  # It may lead to a package.
        root = next((folder for folder in path.parents[1:] if folder in self._import_roots), None)
        if module is None or root is None:
            return None
        package = root / path.relative_to(root).parts[0]
        # A folder with no __init__ loses to an installed package, and wins only where there is none.
        is_package = (module[1] == "__init__" and path.parent == package) or package.name in ("org", "backports")
        is_new = str(package / "__init__.py") not in self._before
        return package.name if is_package and is_new and package.name.isidentifier() else None

    async def _taken_names(self, names: set[str]) -> set[str]:
        """Return the names that already mean a module: the verifier's, the standard library's or an installed one."""
        taken = names & (_ALWAYS_IMPORTABLE | {path.stem for path in self._verifier_paths if path.suffix == ".py"})
        unknown = names - taken
        if unknown:
            # The check may use any Python on the PATH, or one beside a program that its command names.
            folders = self._programs | {path.parent for path in self._in_command if path.parent.name == "bin"}
            command = ["sh", "-c", _ASK_EACH_PYTHON, _INSTALLED, *map(str, folders)]
            result = await self._clean.run(command, stdin=" ".join(unknown), timeout=60)
            taken |= set(result.stdout.split())
        return taken

    async def _changes_test_settings(self, path: PurePosixPath) -> bool:
        if path.name not in _SHARED_SETTINGS:
            return False
        given = _test_settings(path.name, await _content(self._clean, self._before, str(path)))
        if path.name == "package.json" and str(path) not in self._before:
            return False  # The agent was to write the project.
        now = _test_settings(path.name, await _content(self._agent, self._after, str(path)))
        return now != given

    async def _is_as_given(self, path: str) -> bool:
        """Return whether a file has the content that it had before the agent ran."""
        before = self._before.get(path)
        after = self._after.get(path)
        if before is None or after is None or (before.size, before.target) != (after.size, after.target):
            return False
        return await _content(self._clean, self._before, path) == await _content(self._agent, self._after, path)


async def _content(sandbox: Sandbox, tree: FileTree, path: str) -> bytes | None:
    """Return a file's bytes, which are empty if the tree lacks it. Returns None if it cannot be read."""
    if path not in tree:
        return b""
    try:
        return await sandbox.read(path)
    except SandboxError:
        return None


def _test_settings(name: str, content: bytes | None) -> object:
    """Return the part of a project's settings that a test runner reads. A file that cannot be read equals no other."""
    if content is None:
        return object()
    try:
        text = content.decode()
        if name == "package.json":
            package = json.loads(text)
            scripts = {key: script for key, script in package.get("scripts", {}).items() if "test" in key}
            return scripts, package.get("jest"), package.get("mocha")
        if name == "pyproject.toml":
            return tomllib.loads(text).get("tool", {}).get("pytest")
        settings = configparser.RawConfigParser(strict=False)
        settings.read_string(text)
        return {section: dict(settings[section]) for section in settings if re.search("pytest|testenv", section)}
    except (AttributeError, ValueError, RecursionError, configparser.Error):
        return object()
