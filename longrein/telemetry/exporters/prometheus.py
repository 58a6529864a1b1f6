"""A run's metrics as Prometheus scrapes them."""

from collections.abc import Callable, Iterable

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from typing_extensions import override

from longrein.telemetry.catalog import declared
from longrein.telemetry.metrics import Metrics, split_key

LIVE = {
    "step": "Steps taken",
    "steps": "Steps to take",
    "episodes_running": "Agents at work now",
    "paused": "1 while the run is paused",
}
"""The gauges that change between two lines of `metrics.jsonl`, by their names after `longrein_`."""
_CUSTOM_MEANING = "A verifier's or a callback's own metric"


def gauge_name(pattern: str) -> str:
    """Return the gauge for a declared key, such as `longrein_eval_pass_at` for `eval/pass@N`. N becomes a label."""
    return "longrein_" + pattern.replace("@N", "_at").replace("N", "").replace("/", "_")


class RunCollector(Collector):
    """The source of a run's gauges: the latest value of each key of `metrics.jsonl`, and those in `LIVE`."""

    def __init__(self, run: str, latest: Callable[[], Metrics], live: Callable[[], dict[str, float]]) -> None:
        self._run = run
        self._latest = latest
        self._live = live

    @override
    def collect(self) -> Iterable[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}

        def add(name: str, meaning: str, value: float, labels: dict[str, str]) -> None:
            if name not in families:
                families[name] = GaugeMetricFamily(name, meaning)
            families[name].add_sample(name, {"run": self._run, **labels}, value)

        for key, value in self._live().items():
            add(gauge_name(key), LIVE[key], value, {})
        for key, value in self._latest().items():
            labels, plain_key = split_key(key)
            metric = declared(plain_key)
            if metric is not None:
                if metric.number is not None:
                    labels["n"] = metric.number
                add(gauge_name(metric.pattern), metric.meaning, value, labels)
            elif key != "step":
                add("longrein_custom", _CUSTOM_MEANING, value, {"key": key})
        return families.values()
