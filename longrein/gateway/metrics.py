"""What `GET /metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.calls = Counter("longrein_calls", "Model calls, by how they ended.", ["result"], registry=registry)
        self.tokens = Counter("longrein_tokens", "Prompt, cached and sampled tokens.", ["kind"], registry=registry)
        self.episodes = Gauge("longrein_episodes_open", "Episodes with no outcome yet.", registry=registry)
