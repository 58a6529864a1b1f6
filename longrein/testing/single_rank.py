"""Publishing weights with no trainer: one rank, and tensors that a function gives."""

from collections.abc import Callable, Iterable
from pathlib import Path

from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.publisher import PublisherContext, SingleRank, StorePublisher
from longrein.weights.store import WeightStore


def single_rank_publisher(
    store: WeightStore, scratch: Path, snapshot_every: int, export_weights: Callable[[], Iterable[NamedTensor]]
) -> StorePublisher:
    """Make a publisher that stores whatever `export_weights` gives at the time of each call."""
    context = PublisherContext(
        store=store,
        scratch=scratch,
        snapshot_every=snapshot_every,
        export_weights=export_weights,
        collectives=SingleRank(),
    )
    return StorePublisher(context)
