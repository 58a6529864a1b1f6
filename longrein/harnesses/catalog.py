"""The harnesses that can be chosen by name: the built-in ones, and those of installed packages."""

import inspect
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

from longrein.config.plugins import load_attribute
from longrein.harnesses.base import AnyHarness
from longrein.types.errors import LongreinError


@dataclass(frozen=True, kw_only=True)
class InstalledHarness:
    """One row of `longrein harness list`."""

    name: str
    version: str
    """The agent's version that it pins, if it has one."""
    summary: str
    """The first line of its docstring, or why it cannot be loaded."""
    package: str


def installed_harnesses() -> list[InstalledHarness]:
    """Describe each harness that has an entry point, in the order of their names."""
    points = sorted(entry_points(group=AnyHarness.entry_points), key=lambda point: point.name)
    return [_describe(point) for point in points]


def _describe(point: EntryPoint) -> InstalledHarness:
    package = point.dist.name if point.dist else ""
    try:
        harness = load_attribute(point.value)
    except LongreinError as error:  # One broken package does not hide the others.
        return InstalledHarness(name=point.name, version="", summary=str(error), package=package)
    version_field = getattr(harness, "model_fields", {}).get("version")
    version = ""
    if version_field is not None and not version_field.is_required():
        version = str(version_field.default)
    docstring = harness.__doc__ or inspect.getmodule(harness).__doc__ or f"From {package}."
    summary = docstring.strip().partition("\n")[0]
    return InstalledHarness(name=point.name, version=version, summary=summary, package=package)
