"""The `[gateway]` table."""

from pydantic import Field, PositiveFloat

from longrein.config.base import Config, ScoreNeutral


class GatewayConfig(Config):
    host: str = "127.0.0.1"
    port: ScoreNeutral[int] = Field(0, ge=0, le=65535)
    """0 picks a free port."""
    keep_gb: PositiveFloat | None = None
    """The disk that episodes and logs may take, beyond which the oldest go. By default all are kept."""
