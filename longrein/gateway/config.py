"""The `[gateway]` table."""

from pydantic import Field, PositiveFloat

from longrein.config.base import Config, ScoreNeutral


class GatewayConfig(Config):
    """Where the gateway listens, and how much of what it records is kept.

    Harnesses in sandboxes reach the gateway whatever these are. Set the address when agents that you run yourself must
    call it.
    """

    host: str = "127.0.0.1"
    """The address to listen on. The default can be reached only from this machine."""
    port: ScoreNeutral[int] = Field(0, ge=0, le=65535)
    """The port to listen on. 0 picks a free port."""
    keep_gb: PositiveFloat | None = None
    """The gigabytes that episodes and logs may take, beyond which the oldest go. By default all are kept."""
