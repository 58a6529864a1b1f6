"""A run's metrics as Prometheus scrapes them."""

from collections.abc import Callable, Iterable

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from longrein.telemetry.catalog import METRICS, declared
from longrein.telemetry.metrics import Metrics, split_key

LIVE = {
    "step": "Steps taken",
    "steps": "Steps to take",
    "episodes_running": "Agents at work now",
    "paused": "1 while the run is paused",
}
"""What changes between two lines of `metrics.jsonl`, by its name after `longrein_`."""
_CUSTOM = "A verifier's or a callback's own metric"


def gauge_name(key: str) -> str:
    return "longrein_" + key.replace("@N", "_at").replace("N", "").replace("/", "_")


class RunCollector(Collector):
    def __init__(self, run: str, latest: Callable[[], Metrics], live: Callable[[], dict[str, float]]) -> None:
        self._run, self._latest, self._live = run, latest, live

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}

        def add(name: str, meaning: str, value: float, **labels: str) -> None:
            if name not in families:
                families[name] = GaugeMetricFamily(name, meaning)
            families[name].add_sample(name, {"run": self._run, **labels}, value)

        for key, value in self._live().items():
            add(gauge_name(key), LIVE[key], value)
        for key, value in self._latest().items():
            owner, ordinary = split_key(key)
            if found := declared(ordinary):
                labels = {"n": found[1], **owner} if found[1] else owner
                add(gauge_name(found[0]), METRICS[found[0]], value, **labels)
            elif key != "step":
                add("longrein_custom", _CUSTOM, value, key=key)
        return families.values()
