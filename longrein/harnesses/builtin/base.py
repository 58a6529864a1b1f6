"""What the built-in adapters share: a pinned version, and room for the user's own settings."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longrein.config.base import CommandLine, MayHoldKeys
from longrein.harnesses.base import FOLDER, Assignment, Harness, Launch
from longrein.sandboxes.bundles import Bundle

PATIENCE_SECONDS = 24 * 3600
"""For a harness's own time-outs on a model call. Its waits are ours to bound, and not held against it."""


class BuiltinHarness(Harness):
    version: str
    config: MayHoldKeys[dict[str, Any]] = {}
    """The harness's own settings, laid over the adapter's."""
    env: MayHoldKeys[dict[str, str]] = {}
    args: CommandLine[list[str]] = []

    @abstractmethod
    def bundle(self) -> Bundle: ...

    @abstractmethod
    def plain_launch(self, assignment: Assignment) -> Launch:
        """Without `env` and `args`. The command's first word is the name of one of the bundle's programs."""

    def launch(self, assignment: Assignment) -> Launch:
        plain = self.plain_launch(assignment)
        command = [f"{self.bundle().bin}/{plain.command[0]}", *plain.command[1:], *self.args]
        return dataclasses.replace(plain, command=command, env={**plain.env, **self.env})

    def settings(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        return _overlaid(ours, self.config)


def driver(name: str) -> tuple[list[str], dict[str, bytes]]:
    """The command and the file of a script that starts an agent which comes as a library."""
    path = f"{FOLDER}/{name}"
    return ["python", "-I", path], {path: Path(__file__).with_name("drivers").joinpath(name).read_bytes()}


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)}
    return {**under, **over} | {key: _overlaid(under[key], over[key]) for key in both}
