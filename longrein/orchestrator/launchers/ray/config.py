"""The `[cluster]` table."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import Config, ConfigPath, Timeout

Role = Literal["trainer", "engine", "worker"]


class ClusterConfig(Config):
    storage: str = Field(pattern="^(/|[\\w+]+:)")
    """An fsspec URL or a mounted folder that every node can reach. It holds checkpoints, and weights in transit."""
    address: str = "auto"
    """Of the Ray cluster. "auto" is the one that this machine or job is in."""
    files: list[ConfigPath] = []
    """Files and folders to copy to each node, besides the tasks, the harness's files and the plugins."""
    workers: PositiveInt | None = None
    """Sandbox workers, each with a gateway beside it. By default one on each node that can take one."""
    resources: dict[Role, dict[str, PositiveFloat]] = {}
    """Ray resources that each actor of a role asks for, besides its GPUs. `CPU` is 1 unless it is here."""
    place_timeout: Timeout[PositiveFloat] = 900
    """Seconds to wait for those."""

    @model_validator(mode="after")
    def _leave_gpus_to_the_layout(self) -> Self:
        if "GPU" in self.resources.get("engine", {}) or self.resources.get("trainer", {}).get("GPU", 1) != 1:
            raise ValueError("a trainer rank takes one GPU, and an engine as many as its parallel sizes come to")
        return self

    def bundle(self, role: Role, gpus: int = 0) -> dict[str, float]:
        return {"CPU": 1.0, **({"GPU": gpus} if gpus else {}), **self.resources.get(role, {})}
