"""What the controller and the trainer's ranks say to each other, one JSON object on a line. Only ids travel."""

from pathlib import Path
from typing import Literal

import msgspec

from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import Metrics
from longrein.types.episodes import Group
from longrein.types.versions import Version

Objective = Literal["episodes", "chats", "pairs"]


class TrainJob(msgspec.Struct, frozen=True):
    run_dir: str
    model: str
    objective: Objective = "episodes"
    steps: int = 1
    seed: int = 0
    teacher: str | None = None
    replayed: str | None = None
    """The run whose episodes are trained, if it is another."""
    checkpoint: str | None = None
    version: int = 0
    """The version that the checkpoint, or else the model, holds."""
    colocated: bool = False
    """Whether an engine needs the GPUs between steps."""
    policy: str | None = None
    """Which of the `[policies]` it trains, on that one's turns alone. In a replay, it is the source's."""

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.run_dir), None if self.replayed else self.policy)


class Start(msgspec.Struct, tag=True):
    job: TrainJob
    config: str
    """The `[trainer]` table, as JSON."""
    rank: int
    rendezvous: str
    """A file:// or tcp:// URL."""
    gpu: int


class Branch(msgspec.Struct, frozen=True):
    ids: bytes
    """As int32."""
    spans: list[tuple[int, int]]
    """The ranges of `ids` that are targets, in order. A scalar head is read at the token before its target."""


Example = list[Branch]


class Step(msgspec.Struct, tag=True):
    """Of groups or of examples, as the job's objective is."""

    step: int
    groups: list[Group] = []
    examples: list[Example] = []


class Evaluate(msgspec.Struct, tag=True):
    examples: list[Example]


class Publish(msgspec.Struct, tag=True):
    step: int


class Snapshot(msgspec.Struct, tag=True):
    pass


class Save(msgspec.Struct, tag=True):
    """It is answered once the files are whole, which may be after later requests are."""

    folder: str


Request = Step | Evaluate | Publish | Snapshot | Save


class WorkerReply(msgspec.Struct):
    number: int
    """Of the request, where the start is 0."""
    version: Version | None = None
    metrics: Metrics = {}
    warnings: list[str] = []
    error: str | None = None
    checksums: dict[str, str] = {}
    """Of the files that a rank on a cluster has saved."""
