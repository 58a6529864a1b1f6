"""How a version's delta gets from the trainer's ranks to an engine's host without passing through the orchestrator.

Each rank keeps its part of the last few deltas in memory, and serves them under a key of its own. A sidecar is told
where the ranks are, and fetches all the parts at once. So no rank ever waits for an engine, or even knows of one.
"""

import msgspec

from longrein.types.errors import LongreinError

PARTS_KEPT = 4
"""For how many versions a rank keeps its part. An engine that is further behind catches up from the store."""
PART_GONE_STATUS = 410
TRANSFER_FAILED_STATUS = 421


class TransferFailed(LongreinError):
    """A rank's part of a delta did not reach an engine's host. The host's weights are as they were."""


class PartGone(TransferFailed):
    """A rank does not keep the part that it was asked for: the version is an old one, or an earlier trainer's."""


class RankAddress(msgspec.Struct, frozen=True, kw_only=True):
    """Where one rank serves its parts."""

    url: str
    key: str
    by_mooncake: bool = False
    """True if what the rank serves is not a part itself, but a `MooncakeBuffer` that says where to read it."""


class PullRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What a sidecar needs in order to fetch one version's delta from the ranks."""

    number: int
    checksum: str
    ranks: list[RankAddress]
    timeout: float
