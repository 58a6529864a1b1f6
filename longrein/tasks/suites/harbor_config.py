"""A Harbor task's `task.toml`, as far as Longrein can honour it."""

import re
from typing import Any, Literal

from pydantic import Field, PositiveFloat, model_validator

from longrein.core.config import Config

_UNSUPPORTED = {
    "steps": "tasks with several steps",
    "mcp_servers": "MCP servers",
    "skills_dir": "skills",
    "tpu": "TPUs",
    "gpu_types": "a choice of GPU type",
    "allowed_hosts": "a list of allowed hosts",
    "collect": "commands that collect artifacts",
    "service": "compose services",
}
_Mode = Literal["public", "no-network"]


class _Table(Config):
    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for key, feature in _UNSUPPORTED.items():
            if table.pop(key, None) not in (None, [], "main"):
                raise ValueError(f"{key}: Longrein does not support {feature}")
        for key, value in (("network_mode", "allowlist"), ("os", "windows")):
            if table.get(key) == value:
                raise ValueError(f'Longrein does not support {key} = "{value}"')
        for old in ("memory", "storage"):  # Such as "2G", in older tasks.
            if size := re.fullmatch(r"(?i)\s*([\d.]+)\s*([kmg])i?b?\s*", str(table.get(old))):
                del table[old]
                table[f"{old}_mb"] = int(float(size[1]) * 1024 ** ("kmg".index(size[2].lower()) - 1))
        return table


class Healthcheck(_Table):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Environment(_Table):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    os: Literal["linux"] = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    gpus: int = 0
    env: dict[str, str] = {}
    workdir: str | None = None
    healthcheck: Healthcheck | None = None
    network_mode: _Mode | None = None
    allow_internet: bool = True

    def allows_network(self, phase: "Phase") -> bool:
        mode = phase.network_mode or self.network_mode
        return mode == "public" if mode else self.allow_internet


class Phase(_Table):
    timeout_sec: PositiveFloat | None = None
    user: str | int | None = None
    network_mode: _Mode | None = None

    @property
    def user_name(self) -> str | None:
        return None if self.user is None else str(self.user)


class VerifierPhase(Phase):
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None


class Artifact(_Table):
    source: str
    destination: str | None = None
    """On Harbor's host. A separate verifier finds it at `source`."""
    exclude: list[str] = []


class _Solution(_Table):
    env: dict[str, str] = {}


class TaskToml(_Table):
    agent: Phase = Field(default_factory=Phase)
    verifier: VerifierPhase = Field(default_factory=VerifierPhase)
    environment: Environment = Field(default_factory=Environment)
    solution: _Solution = Field(default_factory=_Solution)
    artifacts: list[str | Artifact] = []
    metadata: dict[str, Any] = {}
    # These describe the task, and have no bearing on running it.
    task: Any = None
    version: Any = None
    schema_version: Any = None
    source: Any = None
