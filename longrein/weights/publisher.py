"""The trainer's side of a weight store: turning each new state of a policy into a version."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from longrein.runtime.files import atomically, remove_drafts
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.local_checkpoint import (
    LocalCheckpoint,
    NamedTensor,
    Row,
    checksum_of,
    write_delta,
    write_snapshot,
)
from longrein.weights.store import WeightStore

T = TypeVar("T")


class ObjectCollectives:
    """The ranks that publish together. As it stands, a team of one."""

    rank, size = 0, 1

    def gather(self, value: T, kind: Any) -> list[T]:
        """Everyone's, on the first rank. `kind` is the value's type."""
        return [value]

    def share(self, value: T, kind: Any) -> T:
        """The first rank's."""
        return value


class Publisher:
    """Every rank makes each call. Each keeps and encodes its share of the tensors, and the first writes the store."""

    version: Version
    _replica: LocalCheckpoint

    def __init__(
        self,
        store: WeightStore,
        scratch: Path,
        snapshot_every: int,
        export: Callable[[], Iterable[NamedTensor]],
        team: ObjectCollectives | None = None,
    ) -> None:
        self._store, self._snapshot_every, self._export, self._team = (
            store,
            snapshot_every,
            export,
            team or ObjectCollectives(),
        )
        self._path = scratch / f"{store.policy}-{self._team.rank}.safetensors"

    def start(self, number: int, adapter: LoRAMetadata | None = None) -> Version:
        """Takes the weights that training starts from. In a resumed run they must be the version `number`."""
        write_snapshot(self._path, self._own(self._agreed_export()))
        self._replica = LocalCheckpoint(self._path)
        checksum, first = self._checksum(), self._team.rank == 0
        if self._team.share(first and not self._store.numbers(), bool):
            self.version = Version(self._store.policy, number, None, checksum, 0)
            if first:
                self._store.describe_adapter(adapter)
            return self._record(snapshot=True)
        stored: Any = (self._store.version(number), self._store.numbers()[-1]) if first else None
        self.version, last = self._team.share(stored, tuple[Version, int])
        if self.version.checksum != checksum or (first and self._store.adapter() != adapter):
            raise LongreinError(
                f"The trainer's weights are not this run's version {number}: the model or the checkpoint has "
                "changed since. Put it back, or start a new run with another run_dir."
            )
        if first:
            remove_drafts(self._store.folder)
        # Open episodes may have seen the versions that are rolled back, and an episode's versions never go down.
        return self._add({}, last + 1, self.version.step) if number < last else self.version

    def publish(self, step: int) -> Version:
        return self._add(self._replica.advance(self._own(self._export())), self.version.number + 1, step)

    def snapshot(self) -> None:
        """Of the last version, which the policy must still hold."""
        if self._team.rank:
            deque(self._export(), maxlen=0)
            return
        with atomically(self._store.snapshot(self.version.number)) as draft:
            write_snapshot(draft, self._export())

    def _add(self, changes: dict[str, bytes], number: int, step: int) -> Version:
        parent, everyone = self.version, self._team.gather(changes, dict[str, bytes])
        self.version = Version(parent.policy, number, parent.number, self._checksum(), step)
        if self._team.rank == 0:
            with atomically(self._store.delta(number)) as draft:
                merged = {name: change for each in everyone for name, change in each.items()}
                write_delta(draft, parent.checksum, self.version.checksum, merged)
        return self._record(snapshot=step // self._snapshot_every > parent.step // self._snapshot_every)

    def _record(self, *, snapshot: bool) -> Version:
        if self._team.rank == 0:
            self._store.snapshot(self.version.number).unlink(missing_ok=True)  # From a run that died just here.
        if snapshot:
            self.snapshot()
        if self._team.rank == 0:
            self._store.add(self.version)
        return self.version

    def _agreed_export(self) -> Iterator[NamedTensor]:
        """Export the tensors, then fail on every rank unless all exported the same ones in the same order.

        Each rank works out its share alone, so with different exports some tensors would have two owners or none.
        """
        exported = []
        for tensor in self._export():
            exported.append(f"{tensor.name} ({tensor.dtype} {list(tensor.shape)})")
            yield tensor

        difference = ""
        for expected, found in zip_longest(self._team.share(exported, list[str]), exported, fillvalue="nothing"):
            if found != expected:
                difference = f"where rank 0 has {expected}, rank {self._team.rank} has {found}"
                break
        differences = self._team.gather(difference, str)
        if first_difference := self._team.share(next(filter(None, differences), ""), str):
            raise LongreinError(
                f"The trainer's ranks export different tensors: {first_difference}. Check that every node has the same "
                "model files and the same version of transformers. If they do, this model needs trainer.ranks = 1."
            )

    def _own(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Each tensor goes to the rank that has had the fewest elements so far."""
        shares = [0] * self._team.size
        for tensor in tensors:
            owner = shares.index(min(shares))
            shares[owner] += math.prod(tensor.shape)
            if owner == self._team.rank:
                yield tensor

    def _checksum(self) -> str:
        everyone = self._team.gather(self._replica.rows(), list[Row])
        return self._team.share(checksum_of(row for rows in everyone for row in rows), str)
