"""What a task needs of its sandbox."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

IMAGE_WORKDIR = ""
"""The `workdir` that stands for the image's own."""


@dataclass(frozen=True)
class Build:
    """An image that is built from a folder with a Dockerfile."""

    folder: Path
    timeout: float = 600
    """The seconds that the build may take."""

    def __str__(self) -> str:
        return str(self.folder / "Dockerfile")


@dataclass(frozen=True)
class SandboxSpec:
    """The sandbox that a task asks for. A field that is None takes its value from the `[sandbox]` table."""

    image: str | Build | None = None
    """The container image, by its name or as a folder to build."""
    workdir: str | None = None
    """The folder where the task's files go and commands start."""
    user: str | None = None
    """The user that the agent runs as. By default it is the image's."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables for every command. A PATH here goes in front of the image's."""
    memory_mb: int | None = None
    """The memory limit, in MiB."""
    disk_mb: int | None = None
    """How much the sandbox may write, in MiB."""
    cpus: float | None = None
    """How many cores' time the sandbox may use."""
    gpus: int = 0
    """How many GPUs the sandbox gets."""
    mounts: tuple[Path, ...] = ()
    """Host folders that the sandbox sees, read-only, at the same paths."""
    entrypoint: bool = False
    """Whether the image's ENTRYPOINT is started, as it may run services."""
    agent_network: bool | None = None
    """True asks for a network while the agent runs, and False rules one out."""
    verifier_network: bool | None = None
    """True asks for a network while the verifier runs, and False rules one out."""
