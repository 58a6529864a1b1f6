"""Checking that an optional dependency is installed, and saying how to install it."""

import importlib.util
import json
import shlex

from longrein.types.errors import LongreinError


def is_installed(module: str) -> bool:
    """Return whether a module can be imported, without importing the module itself."""
    parts = module.split(".")
    # `find_spec` raises if a parent is missing, so each parent is looked for first.
    return all(importlib.util.find_spec(".".join(parts[: count + 1])) for count in range(len(parts)))


def require(module: str, extra: str, purpose: str) -> None:
    """Raise an error that says how to install `extra`, unless its `module` is there. `purpose` opens the message."""
    if not is_installed(module):
        raise LongreinError(f"{purpose} needs {module}, of the `{extra}` extra. Run `{install_command(extra)}`.")


def require_torch(purpose: str) -> None:
    """Raise an error that says how to install torch, unless it is there. `purpose` opens the message."""
    require("torch", "train", purpose)


def install_command(extras: str) -> str:
    """Return the pip command that installs these comma-separated extras.

    It names the folder or URL that Longrein was installed from (PEP 610). pip would look up the bare name on PyPI.
    """
    from importlib.metadata import distribution
    from urllib.parse import unquote, urlsplit

    origin = json.loads(distribution("longrein").read_text("direct_url.json") or "{}")
    command = ["pip", "install"]
    if "dir_info" in origin:
        if origin["dir_info"].get("editable"):
            command.append("--editable")
        folder = unquote(urlsplit(origin["url"]).path)
        command.append(f"{folder}[{extras}]")
    elif "vcs_info" in origin:
        vcs = origin["vcs_info"]
        command.append(f"longrein[{extras}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    elif origin:
        command.append(f"longrein[{extras}] @ {origin['url']}")
    else:
        command.append(f"longrein[{extras}]")
    return shlex.join(command)
