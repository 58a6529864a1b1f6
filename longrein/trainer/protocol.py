"""What the controller and the trainer's ranks say to each other, one JSON object on a line. Only ids travel."""

import msgspec

from longrein.core.episodes import Group
from longrein.core.versions import Version
from longrein.telemetry.metrics import Metrics


class Start(msgspec.Struct, tag=True):
    run_dir: str
    model: str
    config: str
    """The `[trainer]` table, as JSON."""
    rank: int
    rendezvous: str
    checkpoint: str | None
    version: int
    """The version that the checkpoint, or else the model, holds."""


class Step(msgspec.Struct, tag=True):
    groups: list[Group]


class Save(msgspec.Struct, tag=True):
    folder: str


class Answer(msgspec.Struct):
    version: Version | None = None
    metrics: Metrics = {}
    error: str | None = None
