"""Dividing a step's episodes among the ranks that take different trees, so that each reads only its own."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from longrein.types.episodes import Group
from longrein.weights.publisher import ObjectCollectives

T = TypeVar("T")


class StepShare(msgspec.Struct, frozen=True, kw_only=True):
    """One of so many equal parts of every step."""

    index: int
    count: int

    @classmethod
    def of(cls, data_parallel: ObjectCollectives) -> "StepShare":
        """Return the share of this process among its data-parallel ranks."""
        return cls(index=data_parallel.rank, count=data_parallel.size)

    def episodes(self, groups: Sequence[Group]) -> list[str]:
        """List the ids of the share's episodes. They are neighbors, so that few groups' prompts are in two shares."""
        ids = list(dict.fromkeys(ref.episode for group in groups for ref in group))
        return ids[len(ids) * self.index // self.count : len(ids) * (self.index + 1) // self.count]


def all_gather(ranks: ObjectCollectives, value: T, kind: Any) -> list[T]:
    """Return every rank's value, on every rank. `kind` is the value's type."""
    return ranks.share(ranks.gather(value, kind), list[kind])
