"""Every metric, from the catalog that Prometheus's help texts come from too."""

from longrein.gateway.metrics import GatewayMetrics
from longrein.telemetry.catalog import SECTIONS
from longrein.telemetry.exporters.prometheus import LIVE, gauge_name
from scripts.manual import markdown


def metrics_by_section() -> dict[str, dict[str, str]]:
    """Return the meaning of each metric, by the title of its section."""
    gateway_metrics = {}
    for family in GatewayMetrics().registry.collect():
        name = f"{family.name}_total" if family.type == "counter" else family.name
        gateway_metrics[name] = family.documentation.removesuffix(".")
    return {
        **SECTIONS,
        "Only in Prometheus": {gauge_name(key): meaning for key, meaning in LIVE.items()},
        "The gateway's own `/metrics`": gateway_metrics,
    }


def metrics_page() -> str:
    """Return a table for each section."""
    parts = []
    for title, metrics in metrics_by_section().items():
        rows = [[f"`{key}`", meaning] for key, meaning in metrics.items()]
        parts += [f"## {title}", markdown.table(["key", "meaning"], rows)]
    return "\n\n".join(parts)
