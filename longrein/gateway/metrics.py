"""What `GET /metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from longrein.types.turns import Turn


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.calls = Counter("longrein_calls", "Model calls, by how they ended.", ["result"], registry=registry)
        self.requests = Counter("longrein_requests", "Requests from harnesses.", ["route"], registry=registry)
        self.episodes = Gauge("longrein_episodes_open", "Episodes with no outcome yet.", registry=registry)
        self.hosted_calls = Counter("longrein_hosted_calls", "Calls that a hosted model answered.", registry=registry)
        tokens = Counter("longrein_tokens", "Prompt, cached and sampled tokens.", ["kind"], registry=registry)
        self._prompt, self._cached, self._sampled = map(tokens.labels, ("prompt", "cached", "sampled"))
        self._malformed = Counter(
            "longrein_malformed_tool_calls", "Calls that did not parse, and were given as text.", registry=registry
        )

    def requests_by_route(self) -> dict[str, int]:
        samples = (sample for metric in self.requests.collect() for sample in metric.samples)
        return {sample.labels["route"]: int(sample.value) for sample in samples if sample.name.endswith("_total")}

    def count_turn(self, turn: Turn, cached_tokens: int, malformed_calls: int) -> None:
        self._prompt.inc(turn.prompt_length)
        self._cached.inc(cached_tokens)
        self._sampled.inc(len(turn.sampled))
        self._malformed.inc(malformed_calls)
