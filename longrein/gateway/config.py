"""The `[gateway]` table."""

from pydantic import Field

from longrein.core.config import Config


class GatewayConfig(Config):
    port: int = Field(0, ge=0, le=65535)
    """On loopback. 0 picks a free port."""
