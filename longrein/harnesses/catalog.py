"""The harnesses that have a name here."""

import inspect
from dataclasses import dataclass
from importlib.metadata import entry_points

from longrein.config.plugins import load_attribute
from longrein.harnesses.base import AnyHarness
from longrein.types.errors import LongreinError


@dataclass(frozen=True)
class Entry:
    name: str
    version: str
    summary: str
    package: str


def catalogue() -> list[Entry]:
    entries = []
    for point in sorted(entry_points(group=AnyHarness.entry_points), key=lambda point: point.name):
        package = point.dist.name if point.dist else ""
        try:
            found = load_attribute(point.value)
        except LongreinError as error:  # One broken package does not hide the others.
            entries.append(Entry(point.name, "", str(error), package))
            continue
        pinned = getattr(found, "model_fields", {}).get("version")
        summary = found.__doc__ or inspect.getmodule(found).__doc__ or f"From {package}."
        version = "" if pinned is None or pinned.is_required() else str(pinned.default)
        entries.append(Entry(point.name, version, summary.strip().partition("\n")[0], package))
    return entries
