"""What a task needs of its sandbox."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

IMAGE_WORKDIR = ""
"""As a `workdir`: the image's own."""


@dataclass(frozen=True)
class Build:
    """An image that is built from a folder with a Dockerfile."""

    folder: Path
    timeout: float = 600

    def __str__(self) -> str:
        return str(self.folder / "Dockerfile")


@dataclass(frozen=True)
class SandboxSpec:
    """What is None comes from the `[sandbox]` table."""

    image: str | Build | None = None
    workdir: str | None = None
    user: str | None = None
    """The agent's. By default it is the image's."""
    env: Mapping[str, str] = field(default_factory=dict)
    """A PATH here goes in front of the image's."""
    memory_mb: int | None = None
    disk_mb: int | None = None
    cpus: float | None = None
    gpus: int = 0
    mounts: tuple[Path, ...] = ()
    """Host folders, read-only at the same paths."""
    entrypoint: bool = False
    """Whether the image's ENTRYPOINT is started, as it may run services."""
    agent_network: bool | None = None
    verifier_network: bool | None = None
