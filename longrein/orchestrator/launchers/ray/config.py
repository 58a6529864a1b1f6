"""The `[cluster]` table."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import Config, ConfigPath, Timeout
from longrein.runtime.accelerator import RAY_RESOURCES

ActorRole = Literal["trainer", "engine", "worker"]


class ClusterConfig(Config):
    """The Ray cluster on which a run trains.

    With this table, the trainers' ranks, the engines and the rollout workers are Ray actors, and Ray assigns their
    GPUs. The `longrein train` process stays where it was started, and keeps the run folder.
    """

    storage: str = Field(pattern="^(/|[\\w+]+:)")
    """An fsspec URL or a mounted folder that every node can reach. It holds checkpoints, and weights in transit."""
    address: str = "auto"
    """The address of the Ray cluster. "auto" is the one that this machine or job is in."""
    files: list[ConfigPath] = []
    """Files and folders to copy to each node, besides the tasks, the harness's files and the plugins."""
    workers: PositiveInt | None = None
    """The number of rollout workers, each with its own gateway. By default, one for each node that can take one."""
    resources: dict[ActorRole, dict[str, PositiveFloat]] = {}
    """Ray resources that each actor of a role asks for, besides its GPUs. `CPU` is 1 unless it is here."""
    place_timeout: Timeout[PositiveFloat] = 900
    """Seconds to wait for the resources that a part needs, at the start or after the loss of a node."""
    download_timeout: Timeout[PositiveFloat] = 7200
    """Seconds that a node may take to download a model, and to convert a quantized one."""

    @model_validator(mode="after")
    def _leave_gpus_to_the_layout(self) -> Self:
        for name in RAY_RESOURCES:
            if name in self.resources.get("engine", {}) or self.resources.get("trainer", {}).get(name, 1) != 1:
                raise ValueError(f"a trainer rank takes one {name}, and an engine as many as its parallel sizes need")
        return self

    def bundle(self, role: ActorRole) -> dict[str, float]:
        """Internal: return the Ray resources of one actor of this role, besides its GPUs."""
        return {"CPU": 1.0} | self.resources.get(role, {})
