"""The trainer's side of a weight store: turning each new state of a policy into a version."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from longrein.runtime.files import atomically, remove_drafts
from longrein.types.errors import LongreinError
from longrein.types.turns import hash_arrays
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights import checksums, codec
from longrein.weights.checksums import HASH_MODULUS, TensorDigest
from longrein.weights.deltas import Delta
from longrein.weights.export import EXPORT, ExportTransform
from longrein.weights.local_checkpoint import NamedTensor, TensorForm, write_snapshot
from longrein.weights.shards import PublishedShards, Shard, WholeTensor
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


class ShardedExport(Protocol):
    """A model's weights as its ranks hold them, which another thread can read while the model trains.

    Over all ranks, the shards and the fixed tensors have each element of the whole export once.
    """

    @property
    def ranks(self) -> ObjectCollectives:
        """The ranks' exchange for the thread that reads, which nothing else uses."""

    @property
    def seconds_held(self) -> float:
        """How long, in all, the optimizer's steps have waited for the shards to be read."""

    def fixed_tensors(self) -> Iterable[NamedTensor]:
        """Yield the exported tensors that training never changes, before the transform. Every rank yields them all."""

    def reading(self) -> AbstractContextManager[Iterable[Shard]]:
        """Keep the weights as they are from this call until the block ends, and give this rank's transformed shards.

        Every rank calls this on the thread that trains. Any thread may enter the block, and one must.
        """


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
    export_shards: Callable[[ExportTransform], ShardedExport | None] = lambda _: None
    """The backend's export of each rank's own shards, if it has one."""

    def tensors(self) -> Iterable[NamedTensor]:
        """Export the policy's present weights as they are published. Every rank must go through all of them."""
        return self.transform.apply(self.export_weights())


class EncodedChanges(msgspec.Struct, frozen=True, kw_only=True):
    """What one rank has found changed in its shards."""

    parts: dict[str, list[bytes]] = {}
    """The rank's parts of the delta."""
    hash_increases: dict[str, int] = {}
    """What they add to each tensor's hash."""


class StorePublisher:
    """The writer of a policy's versions into its weight store, each as a delta from the one before.

    Every rank makes each call. Each takes a share of the tensors that `export_weights` gives, keeps them as they were
    in the last version, and encodes what has changed in them. Rank 0 gathers the changes and writes the store. The
    trainer waits for all of that. `BackgroundPublisher` does the same on the ranks' own shards, while training goes on.
    """

    version: Version
    """The newest version. There is none before `start`."""
    layout: dict[str, TensorForm]
    """The published tensors, in the order of the export."""
    _published: PublishedShards
    _hashes: dict[str, int]
    """Each tensor's hash in the newest version. Only rank 0 has them."""

    def __init__(self, context: PublisherContext) -> None:
        self.ranks = context.collectives
        self._context = context
        self._store = context.store
        self._writes_store = context.collectives.rank == 0

    def start(self, number: int, adapter: LoRAMetadata | None = None) -> Version:
        """Take the weights that training starts from. In a resumed run they must be those of version `number`."""
        self._published = self._first_shards()
        self._hashes = dict.fromkeys(self.layout, 0)
        self._add_to_hashes(self.ranks.gather(self._published.hashes(), dict[str, int]))
        checksum = self.ranks.share(self._checksum(), str)
        store_is_empty = self.ranks.share(self._writes_store and not self._store.numbers(), bool)
        if not store_is_empty:
            self._resume(number, checksum, adapter)
            return self.version
        self.version = Version(policy=self._store.policy, number=number, parent=None, checksum=checksum, step=0)
        self._write_snapshot()  # No delta leads to this version, so the snapshot comes before the record.
        if self._writes_store:
            self._store.describe_adapter(adapter)
            self._store.add(self.version)
        return self.version

    def publish(self, step: int) -> Version:
        """Store the weights after `step` as the next version."""
        is_snapshot_due = self._is_snapshot_due(step)
        changes = self._encode(self._share_of(self._context.tensors()))
        self._add_version(changes, self.version.number + 1, step)
        if is_snapshot_due:
            self._write_snapshot()
        return self.version

    def snapshot(self) -> None:
        """Store the newest version whole. The policy must still hold it."""
        self._write_snapshot()

    def whole_tensors(self) -> Iterable[NamedTensor]:
        """Give rank 0 the newest version's tensors. Every rank must go through what this returns."""
        return self._context.tensors()

    def _first_shards(self) -> PublishedShards:
        """Copy this rank's shards of the weights that training starts from, and set `layout`."""
        return PublishedShards(self._share_of(self._agreed_tensors()))

    def _resume(self, number: int, checksum: str, adapter: LoRAMetadata | None) -> None:
        on_first_rank: Any = None
        if self._writes_store:
            on_first_rank = (self._store.version(number), self._store.numbers()[-1])
        stored: tuple[Version, int] = self.ranks.share(on_first_rank, tuple[Version, int])
        self.version, last_number = stored
        if checksums.is_format_1(self.version.checksum):
            checksum = self._format_1_checksum()
        if self.version.checksum != checksum or (self._writes_store and self._store.adapter() != adapter):
            raise LongreinError(
                f"The trainer's weights are not this run's version {number}: the model or the checkpoint has "
                "changed since. Put it back, or start a new run with another run_dir."
            )
        if self._writes_store:
            remove_drafts(self._store.folder)
        if number != last_number:
            # Open episodes may have seen the versions that are rolled back, and an episode's versions never go down.
            # So the same weights get a new number.
            self._add_version(EncodedChanges(), last_number + 1, self.version.step)

    def _encode(self, shards: Iterable[Shard]) -> EncodedChanges:
        """Find and encode the changes of this rank's shards."""
        parts = defaultdict[str, list[bytes]](list)
        increases = Counter[str]()
        for change in self._published.advance(shards):
            parts[change.name].append(codec.encode(change))
            increases[change.name] += checksums.hash_increase(change, self.layout[change.name].shape)
            increases[change.name] %= HASH_MODULUS
        return EncodedChanges(parts=dict(parts), hash_increases=dict(increases))

    def _add_version(self, changes: EncodedChanges, number: int, step: int) -> None:
        """Store the ranks' changes as a delta, and then the record by which the version comes to exist."""
        parent = self.version
        by_rank = self.ranks.gather(changes, EncodedChanges)
        version: Any = None
        if self._writes_store:
            self._add_to_hashes(rank_changes.hash_increases for rank_changes in by_rank)
            # Weights that stay the same keep their checksum, even if that is of format 1.
            checksum = self._checksum() if any(rank_changes.parts for rank_changes in by_rank) else parent.checksum
            deltas = [Delta(parent=parent.checksum, checksum=checksum, parts=encoded.parts) for encoded in by_rank]
            with atomically(self._store.delta(number)) as draft:
                Delta.join(deltas).write(draft)
            self._store.snapshot(number).unlink(missing_ok=True)  # From a run that died before it wrote the record.
            version = Version(policy=parent.policy, number=number, parent=parent.number, checksum=checksum, step=step)
            self._store.add(version)
        self.version = self.ranks.share(version, Version)

    def _is_snapshot_due(self, step: int) -> bool:
        every = self._context.snapshot_every
        return step // every > self.version.step // every  # A step may have made no version.

    def _write_snapshot(self) -> None:
        if not self._writes_store:
            for _ in self.whole_tensors():  # Rank 0 needs this rank's part of each tensor.
                pass
            return
        self._store.folder.mkdir(parents=True, exist_ok=True)
        with atomically(self._store.snapshot(self.version.number)) as draft:
            write_snapshot(draft, map(self._checked, self.whole_tensors()), self.layout)

    def _checked(self, tensor: NamedTensor) -> NamedTensor:
        """Hash a whole tensor, which must give what the changes so far have added up to."""
        if checksums.tensor_hash(tensor.bits, tensor.shape) != self._hashes[tensor.name]:
            raise LongreinError(
                f"The trainer's {tensor.name} is not that of version {self.version.number}, which it last published. "
                "Run the same command to resume from the last checkpoint."
            )
        return tensor

    def _agreed_tensors(self) -> Iterator[NamedTensor]:
        """Export the tensors and set `layout`, then fail on every rank unless all exported the same in the same order.

        Each rank works out its share alone, so with different exports some tensors would have two owners or none.
        """
        self.layout = {}
        exported = []
        for tensor in self._context.tensors():
            self.layout[tensor.name] = TensorForm(dtype=tensor.dtype, shape=tuple(tensor.shape))
            exported.append(f"{tensor.name} ({tensor.dtype} {list(tensor.shape)})")
            yield tensor

        difference = ""
        for on_first, on_this in zip_longest(self.ranks.share(exported, list[str]), exported, fillvalue="nothing"):
            if on_this != on_first:
                difference = f"where rank 0 has {on_first}, rank {self.ranks.rank} has {on_this}"
                break
        differences = [text for text in self.ranks.gather(difference, str) if text]
        differences = self.ranks.share(differences, list[str])
        if differences:
            raise LongreinError(
                f"The trainer's ranks export different tensors: {differences[0]}. Check that every node has the same "
                "model files and the same version of transformers. If they do, this model needs trainer.ranks = 1."
            )

    def _share_of(self, tensors: Iterable[NamedTensor]) -> Iterator[WholeTensor]:
        """Yield this rank's tensors. Each tensor goes to the rank that has had the fewest elements so far."""
        elements = [0] * self.ranks.size
        for tensor in tensors:
            owner = elements.index(min(elements))
            elements[owner] += math.prod(tensor.shape)
            if owner == self.ranks.rank:
                yield WholeTensor(tensor)

    def _add_to_hashes(self, increases_by_rank: Iterable[dict[str, int]]) -> None:
        for increases in increases_by_rank:
            for name, increase in increases.items():
                self._hashes[name] = (self._hashes[name] + increase) % HASH_MODULUS

    def _checksum(self) -> str:
        return checksums.checksum_of(
            checksums.digest_of(name, layout.dtype, layout.shape, self._hashes[name])
            for name, layout in self.layout.items()
        )

    def _format_1_checksum(self) -> str:
        """Compute the checksum that the present weights have in a store of format 1."""
        digests = [
            TensorDigest(name=tensor.name, dtype=tensor.dtype, shape=list(tensor.shape), hash=hash_arrays(tensor.bits))
            for tensor in self.whole_tensors()
            if self._writes_store
        ]
        return self.ranks.share(checksums.format_1_checksum_of(digests), str)
