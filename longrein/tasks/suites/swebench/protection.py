"""Which of an agent's changes stay out of its patch, because they could sway the tests without fixing anything."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

PROTECTED_NAMES = [
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg"),
    *("pyproject.toml", "setup.py", "*requirements*.txt", "Makefile"),
    *("sitecustomize*", "usercustomize*", "*.pth", "*.pyc", "*.dist-info", "*.egg-info", ".venv"),
    *("package.json", "node_modules", "jest.config.*", "vitest.config.*", "karma.conf.*", ".mocharc*"),
    *("phpunit.xml*", ".rspec", "spec_helper.rb"),
    *("gradlew", "gradle-wrapper.*", "build.gradle*", "mvnw", ".mvn", "pom.xml", "build.xml"),
    *("Cargo.toml", ".cargo", "CMakeLists.txt", "Makefile.am", "runtest"),
]
_TEST_FOLDERS = ("test", "tests", "Tests", "__tests__", "__mocks__", "__snapshots__", "testdata", "test-data")
_TEST_FILES = ("test_*.py", "*_test.py", "test.py", "tests.py", "*_test.go", "*_spec.rb", "*.test.*", "*.spec.[jt]s*")
_IMPORT_ROOTS = ("src", "lib", "bin")
"""The folders that are often on Python's path, besides the repository's own."""


def is_test_path(path: str) -> bool:
    """Return whether a path is named like a test, or lies in a folder of tests."""
    return _test_folder(path) is not None or _matches(PurePosixPath(path).name, _TEST_FILES)


def top_level_module(path: str) -> tuple[str, str] | None:
    """Return the name under which Python could import a file or its package, and the path of that one."""
    parts = PurePosixPath(path).parts
    if not path.endswith((".py", ".pyc", ".so")):
        return None
    depth = 1 if len(parts) > 1 and parts[0] in _IMPORT_ROOTS else 0
    return parts[depth].partition(".")[0], "/".join(parts[: depth + 1])


@dataclass(frozen=True, kw_only=True)
class Protection:
    """The rules for which changes stay out of one instance's graded patch."""

    names: Sequence[str]
    """Patterns for the names of files and folders."""
    test_files: Sequence[str]
    gold_paths: Sequence[str]
    """What the real fix changes, which the agent may change too."""

    def keeps_out(self, path: str) -> bool:
        """Return whether a change to this path is dropped."""
        if path in self.gold_paths:
            return False
        pure = PurePosixPath(path)
        if any(pure.is_relative_to(test_file) for test_file in self.test_files):
            return True
        if any(_matches(part, self.names) for part in pure.parts) or _matches(pure.name, _TEST_FILES):
            return True
        # A folder such as django/test is source code, if the real fix is in it.
        folder = _test_folder(path)
        return folder is not None and folder not in map(_test_folder, self.gold_paths)

    def shadowing(self, added: Iterable[str], existing: Collection[str], installed: Collection[str]) -> list[str]:
        """Return the new modules that Python would import in place of the standard library or a package."""
        shadows = []
        for path in added:
            module = top_level_module(path)
            if module and path not in self.gold_paths:
                name, place = module
                if name in installed and place not in existing:
                    shadows.append(path)
        return shadows


def _test_folder(path: str) -> PurePosixPath | None:
    """Return the outermost folder of tests that holds a path. For sympy's bin/test, that is the path itself."""
    parts = PurePosixPath(path).parts
    for depth, part in enumerate(parts, 1):
        if part in _TEST_FOLDERS:
            return PurePosixPath(*parts[:depth])
    return None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
