"""Publishing weights with no trainer: one rank, and tensors that a function gives."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.publisher import PublisherContext, StorePublisher
from longrein.weights.store import WeightStore

T = TypeVar("T")


class SingleRank:
    """The `ObjectCollectives` of a rank that is alone."""

    rank = 0
    size = 1

    def gather(self, value: T, kind: Any) -> list[T]:
        return [value]

    def share(self, value: T, kind: Any) -> T:
        return value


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
