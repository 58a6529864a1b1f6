"""The trainer's side of a weight store: turning each new state of a policy into a version."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol, TypeVar

from longrein.runtime.files import atomically, remove_drafts
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.export import EXPORT, ExportTransform
from longrein.weights.local_checkpoint import (
    LocalCheckpoint,
    NamedTensor,
    TensorDigest,
    checksum_of,
    write_delta,
    write_snapshot,
)
from longrein.weights.store import WeightStore

T = TypeVar("T")


class ObjectCollectives(Protocol):
    """The exchange of plain values among the trainer's ranks.

    Every rank must make each call, in the same order. `kind` is the value's type, as msgspec takes it.
    """

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    def gather(self, value: T, kind: Any) -> list[T]:
        """Collect every rank's value on rank 0. The other ranks get an empty list."""

    def share(self, value: T, kind: Any) -> T:
        """Give every rank the value of rank 0."""


class SingleRank:
    """The `ObjectCollectives` of a trainer that has only one process."""

    rank = 0
    size = 1

    def gather(self, value: T, kind: Any) -> list[T]:
        """Return the only rank's value as a list."""
        return [value]

    def share(self, value: T, kind: Any) -> T:
        """Return the value as it is."""
        return value


@dataclass(frozen=True, kw_only=True)
class PublisherContext:
    """What the trainer's half of a weight transport is made from, on one rank."""

    store: WeightStore
    """The policy's versions. Only rank 0 may touch it: on a cluster, the others do not have its files."""
    scratch: Path
    """A folder for this rank's own files."""
    snapshot_every: int
    """The steps between whole copies in the store."""
    export_weights: Callable[[], Iterable[NamedTensor]]
    """The backend's export. It gathers each tensor from the ranks, so every rank must go through all of it."""
    collectives: ObjectCollectives
    """The exchange of small values among the ranks."""
    transform: ExportTransform = EXPORT
    """What is done to the backend's tensors before they are published."""

    def tensors(self) -> Iterable[NamedTensor]:
        """Export the policy's present weights as they are published. Every rank must go through all of them."""
        return self.transform.apply(self.export_weights())


class StorePublisher:
    """The writer of a policy's versions into its weight store, each as a delta from the one before.

    Every rank makes each call. Each keeps a copy on disk of its share of the last version's tensors, and encodes what
    has changed in those. Rank 0 gathers the changes and writes the store.
    """

    version: Version
    """The newest version. There is none before `start`."""
    _share: LocalCheckpoint

    def __init__(self, context: PublisherContext) -> None:
        self._context = context
        self._store = context.store
        self._ranks = context.collectives
        self._writes_store = context.collectives.rank == 0

    def start(self, number: int, adapter: LoRAMetadata | None = None) -> Version:
        """Take the weights that training starts from. In a resumed run they must be those of version `number`."""
        path = self._context.scratch / f"{self._store.policy}-{self._ranks.rank}.safetensors"
        write_snapshot(path, self._share_of(self._agreed_tensors()))
        self._share = LocalCheckpoint(path)
        checksum = self._checksum()
        store_is_empty = self._ranks.share(self._writes_store and not self._store.numbers(), bool)
        if not store_is_empty:
            return self._resume(number, checksum, adapter)
        self.version = Version(policy=self._store.policy, number=number, parent=None, checksum=checksum, step=0)
        if self._writes_store:
            self._store.describe_adapter(adapter)
        return self._commit(with_snapshot=True)

    def publish(self, step: int) -> Version:
        """Store the weights after `step` as the next version."""
        changes = self._share.advance(self._share_of(self._context.tensors()))
        return self._add_version(changes, self.version.number + 1, step)

    def snapshot(self) -> None:
        """Store the newest version whole. The policy must still hold it."""
        if self._writes_store:
            with atomically(self._store.snapshot(self.version.number)) as draft:
                write_snapshot(draft, self._context.tensors())
        else:
            for _ in self._context.tensors():  # Rank 0 needs this rank's part of each tensor.
                pass

    def _resume(self, number: int, checksum: str, adapter: LoRAMetadata | None) -> Version:
        on_first_rank: Any = None
        if self._writes_store:
            on_first_rank = (self._store.version(number), self._store.numbers()[-1])
        stored: tuple[Version, int] = self._ranks.share(on_first_rank, tuple[Version, int])
        self.version, last_number = stored
        if self.version.checksum != checksum or (self._writes_store and self._store.adapter() != adapter):
            raise LongreinError(
                f"The trainer's weights are not this run's version {number}: the model or the checkpoint has "
                "changed since. Put it back, or start a new run with another run_dir."
            )
        if self._writes_store:
            remove_drafts(self._store.folder)
        if number == last_number:
            return self.version
        # Open episodes may have seen the versions that are rolled back, and an episode's versions never go down.
        # So the same weights get a new number.
        return self._add_version({}, last_number + 1, self.version.step)

    def _add_version(self, changes: dict[str, bytes], number: int, step: int) -> Version:
        parent = self.version
        all_changes: dict[str, bytes] = {}
        for rank_changes in self._ranks.gather(changes, dict[str, bytes]):
            all_changes |= rank_changes
        checksum = self._checksum()
        self.version = Version(policy=parent.policy, number=number, parent=parent.number, checksum=checksum, step=step)
        if self._writes_store:
            with atomically(self._store.delta(number)) as draft:
                write_delta(draft, parent.checksum, checksum, all_changes)
        every = self._context.snapshot_every
        return self._commit(with_snapshot=step // every > parent.step // every)  # A step may have made no version.

    def _commit(self, *, with_snapshot: bool) -> Version:
        """Write the newest version's record, by which it comes to exist."""
        if self._writes_store:
            self._store.snapshot(self.version.number).unlink(missing_ok=True)  # From a run that died just here.
        if with_snapshot:
            self.snapshot()
        if self._writes_store:
            self._store.add(self.version)
        return self.version

    def _agreed_tensors(self) -> Iterator[NamedTensor]:
        """Export the tensors, then fail on every rank unless all exported the same ones in the same order.

        Each rank works out its share alone, so with different exports some tensors would have two owners or none.
        """
        exported = []
        for tensor in self._context.tensors():
            exported.append(f"{tensor.name} ({tensor.dtype} {list(tensor.shape)})")
            yield tensor

        difference = ""
        for on_first, on_this in zip_longest(self._ranks.share(exported, list[str]), exported, fillvalue="nothing"):
            if on_this != on_first:
                difference = f"where rank 0 has {on_first}, rank {self._ranks.rank} has {on_this}"
                break
        differences = [text for text in self._ranks.gather(difference, str) if text]
        differences = self._ranks.share(differences, list[str])
        if differences:
            raise LongreinError(
                f"The trainer's ranks export different tensors: {differences[0]}. Check that every node has the same "
                "model files and the same version of transformers. If they do, this model needs trainer.ranks = 1."
            )

    def _share_of(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Yield this rank's tensors. Each tensor goes to the rank that has had the fewest elements so far."""
        elements = [0] * self._ranks.size
        for tensor in tensors:
            owner = elements.index(min(elements))
            elements[owner] += math.prod(tensor.shape)
            if owner == self._ranks.rank:
                yield tensor

    def _checksum(self) -> str:
        """Compute the checksum of all the ranks' shares together."""
        digests: list[TensorDigest] = []
        for rank_digests in self._ranks.gather(self._share.digests(), list[TensorDigest]):
            digests += rank_digests
        return self._ranks.share(checksum_of(digests), str)
