"""What `GET /metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from longrein.gateway.policies import PolicyReply
from longrein.types.turns import Turn


class GatewayMetrics:
    """One gateway's Prometheus counters, in a registry of their own."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.calls = Counter("longrein_calls", "Model calls, by how they ended.", ["result"], registry=registry)
        self.requests = Counter("longrein_requests", "Requests from harnesses.", ["route"], registry=registry)
        self.episodes = Gauge("longrein_episodes_open", "Episodes with no outcome yet.", registry=registry)
        self._hosted = Counter("longrein_hosted_calls", "Calls that a hosted model answered.", registry=registry)
        tokens = Counter("longrein_tokens", "Prompt, cached and sampled tokens.", ["kind"], registry=registry)
        self._prompt = tokens.labels("prompt")
        self._cached = tokens.labels("cached")
        self._sampled = tokens.labels("sampled")
        drafts = Counter("longrein_draft_tokens", "Guesses of speculative decoding.", ["kind"], registry=registry)
        self._proposed_drafts = drafts.labels("proposed")
        self._accepted_drafts = drafts.labels("accepted")
        self._malformed = Counter(
            "longrein_malformed_tool_calls", "Calls that did not parse, and were given as text.", registry=registry
        )

    def requests_by_route(self) -> dict[str, int]:
        """Return how many requests each route has had."""
        samples = (sample for metric in self.requests.collect() for sample in metric.samples)
        return {sample.labels["route"]: int(sample.value) for sample in samples if sample.name.endswith("_total")}

    def count_turn(self, turn: Turn, reply: PolicyReply) -> None:
        """Count the tokens and the malformed tool calls of a turn."""
        if turn.hosted:
            self._hosted.inc()
        self._prompt.inc(turn.prompt_length)
        self._cached.inc(reply.result.generation.cached_tokens)
        self._sampled.inc(len(turn.sampled))
        self._proposed_drafts.inc(reply.result.generation.proposed_drafts)
        self._accepted_drafts.inc(reply.result.generation.accepted_drafts)
        self._malformed.inc(reply.malformed_calls)
