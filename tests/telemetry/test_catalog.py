import re

from longrein.gateway.metrics import GatewayMetrics
from longrein.telemetry.catalog import METRICS, SECTIONS
from longrein.telemetry.exporters.prometheus import LIVE, gauge_name
from tests.support.commands import REPOSITORY, assert_page_has


def test_the_page_is_generated_from_the_declarations(request):
    tables = {title: {f"`{key}`": text for key, text in keys.items()} for title, keys in SECTIONS.items()}
    tables["Only in Prometheus"] = {f"`{gauge_name(key)}`": text for key, text in LIVE.items()}
    tables["The gateway's own `/metrics`"] = {
        f"`{family.name}{'_total' * (family.type == 'counter')}`": family.documentation.removesuffix(".")
        for family in GatewayMetrics().registry.collect()
    }
    lines = []
    for title, rows in tables.items():
        lines += ["", f"### {title}", "", "| | |", "|---|---|", *(f"| {key} | {text} |" for key, text in rows.items())]
    assert_page_has(
        REPOSITORY / "docs/metrics.md", "<!-- Generated: pytest tests/telemetry --write-docs -->", lines, request
    )


def test_each_key_that_the_source_spells_out_is_declared():
    families = "|".join({key.partition("/")[0] for key in METRICS})
    source = "".join(path.read_text() for path in (REPOSITORY / "longrein").rglob("*.py"))
    spelled = set(re.findall(rf'"((?:{families})/[a-z_]+)"', source))
    assert len(spelled) > 60 and spelled <= METRICS.keys()


def test_no_two_keys_share_a_gauge():
    assert len({gauge_name(key) for key in [*METRICS, *LIVE]}) == len(METRICS) + len(LIVE)
