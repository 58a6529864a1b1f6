"""The `[telemetry]` table."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from longrein.config.base import Config
from longrein.runtime.extras import require


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:4318")
    return url.rstrip("/")


_HttpUrl = Annotated[str, AfterValidator(_http_url)]


class TelemetryConfig(Config):
    """The `[telemetry]` table: where a run can be watched, besides its own folder.

    Every run serves its metrics for Prometheus. The other services are off unless they are named here. One that is slow
    or down never holds the run up, and only misses some of it.
    """

    name: str | None = Field(None, min_length=1)
    """The run's name in outside services. By default it is the name of the run's folder."""
    host: str = "127.0.0.1"
    """The address on which the run listens for Prometheus and for commands such as `longrein status`."""
    port: int = Field(0, ge=0, le=65535)
    """The port on which the run listens for Prometheus and for commands. With 0, a free one is picked."""
    otlp: _HttpUrl | None = None
    """The HTTP address of an OpenTelemetry collector, which gets a trace of each episode and each step."""
    insight: _HttpUrl | None = None
    """The address of an RL-Insight server, which gets the run's metrics and traces."""
    tensorboard: bool = False
    """Whether to write the metrics as TensorBoard events, in the `tensorboard` folder of the run."""
    wandb: str | None = Field(None, min_length=1)
    """The Weights & Biases project that gets the metrics, as "project" or "entity/project"."""

    def check(self) -> None:
        """Raise if a package that one of the chosen services needs is not installed."""
        if self.otlp or self.insight:
            require("opentelemetry.exporter.otlp.proto.http", "otel", "Sending traces")
        if self.tensorboard:
            require("tensorboardX", "tensorboard", "telemetry.tensorboard")
        if self.wandb:
            require("wandb", "wandb", "telemetry.wandb")
