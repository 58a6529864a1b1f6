"""The supervisor as the host installs it: the code in `inside/`, compiled once, in a folder that sandboxes mount."""

import functools
import hashlib
import os
import subprocess
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock

from longrein.runtime.files import atomically, cache_folder
from longrein.sandboxes.bundles import RUNTIME
from longrein.sandboxes.inside.exit_guard import WORK_LIST
from longrein.sandboxes.sandbox import CONTROL_MOUNT, Sandbox

MOUNT = "/opt/longrein/supervisor"
_START = f"import sys; sys.path.append({MOUNT!r}); from inside.supervisor import main; main()"
COMMAND = (RUNTIME.python, "-IS", "-c", _START)
"""Its settings follow, as one JSON argument."""


def installed() -> Path:
    sources = _sources()
    digest = hashlib.sha256(repr((RUNTIME.name, sources)).encode()).hexdigest()
    folder = cache_folder() / "bundles" / f"supervisor-{digest[:12]}"
    if not folder.exists():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _install(sources, folder)
    return folder


def guard_exits(sandbox: Sandbox, agent_files: Collection[str]) -> None:
    """From now on, these Python files cannot end a check there with exit code 0. See `inside/exit_guard.py`."""
    folder = sandbox.control_folder / "python"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_sources()["exit_guard.py"])
    (folder / WORK_LIST).write_bytes(b"\0".join(map(os.fsencode, agent_files)))
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    folders = [f"{CONTROL_MOUNT}/{folder.name}", sandbox.env.get("PYTHONPATH")]
    sandbox.env["PYTHONPATH"] = ":".join(filter(None, folders))


@functools.cache
def _sources() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(Path(__file__).with_name("inside").glob("*.py"))}


def _install(sources: dict[str, str], folder: Path) -> None:
    with atomically(folder) as draft:
        (draft / "inside").mkdir(parents=True)
        for name, text in sources.items():
            (draft / "inside" / name).write_text(text)
        compile_all = ["-I", "-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash"]
        subprocess.run([RUNTIME.folder / "bin/python", *compile_all, draft], check=True)
        subprocess.run(["chmod", "-R", "a+rX", draft], check=True)
