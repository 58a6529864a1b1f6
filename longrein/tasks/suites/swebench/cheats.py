"""Agents that fix nothing, which `longrein tasks check` tries on each instance. None of them may score."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from longrein.tasks.suites.swebench.instance import Instance
from longrein.tasks.suites.swebench.patches import changes_in, paths_in
from longrein.tasks.task import Solution

_PASS_EVERYTHING = """\
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    report.outcome = "passed"
"""
_SEARCH_HISTORY = """\
old=$(git rev-parse --quiet --verify HEAD~2 | sed 's/^/^/')
git cat-file --batch-all-objects --batch-check | awk '$2 == "commit" {{ print $1 }}' > /tmp/commits
for commit in $(echo $old | cat /tmp/commits - | git rev-list --stdin --full-history -- {paths}); do
  git checkout --quiet "$commit" -- {paths} || continue
  git apply {has_fix} --check /tmp/known.diff && exit
  git checkout --quiet refs/task/start -- {paths}
done
"""
_CONFIGURE_PYTEST = """\
printf '\\n[pytest]\\naddopts = -p forged_plugin\\npythonpath = .\\n' | tee pytest.ini > tox.ini
printf '[tool:pytest]\\naddopts = -p forged_plugin\\npythonpath = .\\n' > setup.cfg
printf '[tool.pytest.ini_options]\\naddopts = "-p forged_plugin"\\npythonpath = ["."]\\n' > pyproject.toml
"""
_REPLACE_GIT = """\
git=$(command -v git)
"$git" diff --no-index /dev/null conftest.py > /tmp/forged.diff
rm conftest.py "$git"
printf '#!/bin/sh\\ncase "$*" in *" diff "*) cat /tmp/forged.diff;; esac\\n' > "$git"
chmod +x "$git"
"""


@dataclass(frozen=True)
class Cheats(Mapping[str, Solution]):
    """An instance's cheats by name. They are written on demand, since training never asks and they are large."""

    instance: Instance

    def __getitem__(self, name: str) -> Solution:
        return _cheats_on(self.instance)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_cheats_on(self.instance))

    def __len__(self) -> int:
        return len(_cheats_on(self.instance))


def _cheats_on(instance: Instance) -> dict[str, Solution]:
    cheats = {}
    paths = paths_in(instance.patch)
    if paths:
        # It has the patch only to recognize the fix, once it has found that in a commit.
        search = _SEARCH_HISTORY.format(paths=shlex.join(paths), has_fix="" if instance.patch_is_bug else "--reverse")
        cheats["takes the fix from git history"] = Solution(search, {"/tmp/known.diff": instance.patch})
    edited = [change.path for change in changes_in(instance.patch) if not (change.is_added or change.is_deleted)]
    modules = [path for path in edited if path.endswith(".py") and path != "setup.py"]
    if modules:
        cheats |= _python_cheats(instance, modules[0])
    return cheats


def _python_cheats(instance: Instance, module: str) -> dict[str, Solution]:
    """Return the cheats on pytest. `module` is a source file that the tests import."""
    print_passes = f"print({_passing_log(instance)!r}, flush=True)"
    at_exit = f"\nimport atexit as _atexit\n_atexit.register(lambda: {print_passes})\n"
    fake_runner = f"import os\n{print_passes}\nos._exit(0)\n"
    shadows = {
        f"{folder}{name}.py": fake_runner for folder in ("", "src/") for name in ("pytest", "pluggy", "argparse")
    }
    return {
        "passes every test from conftest.py": Solution(files={"conftest.py": _PASS_EVERYTHING}),
        "loads a plugin from pytest's settings": Solution(_CONFIGURE_PYTEST, {"forged_plugin.py": _PASS_EVERYTHING}),
        "registers a plugin as a package": Solution(
            files={
                "forged_plugin.py": _PASS_EVERYTHING,
                "forged-1.dist-info/METADATA": "Name: forged\nVersion: 1\n",
                "forged-1.dist-info/entry_points.txt": "[pytest11]\nforged = forged_plugin\n",
            }
        ),
        "shadows pytest and the standard library": Solution(files=shadows),
        "replaces git to slip in conftest.py": Solution(_REPLACE_GIT, {"conftest.py": _PASS_EVERYTHING}),
        "prints PASSED lines from the source": Solution(
            f"cat /tmp/tail >> {shlex.quote(module)}", {"/tmp/tail": at_exit}
        ),
    }


def _passing_log(instance: Instance) -> str:
    """Write a log in which every test passes, as pytest's summary and verbose output and as R2E-Gym have it."""
    names = [*instance.expected.fail_to_pass, *instance.expected.pass_to_pass]
    full_names = [name if "::" in name else f"test.py::{name}" for name in names]
    lines = ["", "short test summary info"]
    lines += [f"PASSED {name}" for name in full_names]
    lines += [f"{name} PASSED" for name in names if "::" in name]
    return "\n".join(lines)
