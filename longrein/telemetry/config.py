"""The `[telemetry]` table."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from longrein.config.base import Config
from longrein.runtime.extras import require


def _http_url(url: str) -> str:
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:4318")
    return url.rstrip("/")


_Url = Annotated[str, AfterValidator(_http_url)]


class TelemetryConfig(Config):
    name: str | None = Field(None, min_length=1)
    """What the run is called outside its folder. By default, the folder's name."""
    host: str = "127.0.0.1"
    port: int = Field(0, ge=0, le=65535)
    """Where Prometheus and `longrein status` reach the run. 0 picks a free port."""
    otlp: _Url | None = None
    """An OpenTelemetry collector's HTTP address, for traces."""
    insight: _Url | None = None
    """An RL-Insight server."""
    tensorboard: bool = False
    wandb: str | None = Field(None, min_length=1)
    """A Weights & Biases project, or entity/project."""

    def check(self) -> None:
        if self.otlp or self.insight:
            require("opentelemetry.exporter.otlp.proto.http", "otel", "Sending traces")
        if self.tensorboard:
            require("tensorboardX", "tensorboard", "telemetry.tensorboard")
        if self.wandb:
            require("wandb", "wandb", "telemetry.wandb")
