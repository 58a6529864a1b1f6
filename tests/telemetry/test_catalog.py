import re

from longrein.telemetry.catalog import METRICS
from longrein.telemetry.exporters.prometheus import LIVE, gauge_name
from tests.support.commands import REPOSITORY


def test_each_key_that_the_source_spells_out_is_declared():
    families = "|".join({key.partition("/")[0] for key in METRICS})
    source = "".join(path.read_text() for path in (REPOSITORY / "longrein").rglob("*.py"))
    spelled = set(re.findall(rf'"((?:{families})/[a-z_]+)"', source))
    assert len(spelled) > 60 and spelled <= METRICS.keys()


def test_no_two_keys_share_a_gauge():
    assert len({gauge_name(key) for key in [*METRICS, *LIVE]}) == len(METRICS) + len(LIVE)
