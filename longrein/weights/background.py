"""Publishing from each rank's own shards, on a thread that works while the next step trains."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np
from typing_extensions import override

from longrein.types.errors import LongreinError
from longrein.types.versions import Version
from longrein.weights.checksums import HASH_MODULUS, tensor_hash
from longrein.weights.deltas import Delta
from longrein.weights.local_checkpoint import NamedTensor, bits_dtype
from longrein.weights.publisher import PublisherContext, StorePublisher
from longrein.weights.shards import Box, PublishedShards, Shard

T = TypeVar("T")

BUCKET_ELEMENTS = 2**24
"""How much of the model rank 0 joins at once for a snapshot, unless one tensor is larger."""


class BackgroundPublisher(StorePublisher):
    """A `StorePublisher` for which the trainer does not wait.

    Only the optimizer's step changes weights, so the next forward and backward passes run while one thread on each rank
    compares that rank's shards with the last version, encodes the changes and sends them to rank 0. No whole tensor is
    gathered or hashed. The optimizer's next step waits only if the shards have not been read by then. Snapshots are
    joined from the ranks' copies of the last version, on the same thread, after that version has been announced.

    A backend with no `export_shards` gathers its tensors on the thread that trains, and so the trainer waits for it.
    """

    def __init__(self, context: PublisherContext, on_delta: Callable[[int, Delta], None] | None = None) -> None:
        """`on_delta` gets each new version's number and this rank's part of its delta, before the run hears of it."""
        super().__init__(context)
        self._on_delta = on_delta
        self._export = context.export_shards(context.transform)
        if self._export is not None:
            self.ranks = self._export.ranks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="publisher")
        self._failure: Exception | None = None
        """What the thread's work has failed with. The ranks may be out of step after it, so all later work fails."""
        self._is_snapshot_owed = False

    @property
    def seconds_held(self) -> float:
        """How long, in all, the optimizer's steps have waited for the shards to be read."""
        return 0.0 if self._export is None else self._export.seconds_held

    def begin(self, step: int) -> Future[Version]:
        """Start to store the weights after `step` as the next version. The model may be used at once."""
        reading: AbstractContextManager[Iterable[Shard]]
        if self._export is None:
            reading = nullcontext(self._share_of(self._context.tensors()))
        else:
            reading = self._export.reading()
        version = self._queue(lambda: self._publish_from(reading, step))
        self.submit(self._write_owed_snapshot)
        return version

    @override
    def publish(self, step: int) -> Version:
        version = self.begin(step).result()
        self.idle().result()
        return version

    @override
    def snapshot(self) -> None:
        self.submit(self._write_snapshot).result()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Do something that uses `ranks`, after all that has been begun. If it fails, so does all later work."""

        def unless_failed() -> T:
            self._raise_earlier_failure()
            return work()

        return self._queue(unless_failed)

    def idle(self) -> Future[None]:
        """Return a wait for all that has been begun, which fails if any of that has."""
        return self.submit(lambda: None)

    @override
    def whole_tensors(self) -> Iterable[NamedTensor]:
        if self._export is None:
            return super().whole_tensors()
        return (tensor for names in self._buckets() for tensor in self._joined(names))

    def _queue(self, work: Callable[[], T]) -> Future[T]:
        def noting_failure() -> T:
            try:
                return work()
            except Exception as error:
                self._failure = error
                raise

        if self._export is not None:
            return self._thread.submit(noting_failure)
        done = Future[T]()
        done.set_result(noting_failure())  # The work uses the backend's own collectives, so it stays on this thread.
        return done

    def _raise_earlier_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _publish_from(self, reading: AbstractContextManager[Iterable[Shard]], step: int) -> Version:
        parent = self.version
        with reading as shards:  # It is entered whatever has failed, or the optimizer would wait for ever.
            self._raise_earlier_failure()
            encoded = self._encode(shards)
        self._is_snapshot_owed = self._is_snapshot_due(step)
        self._add_version(encoded, parent.number + 1, step)
        if self._on_delta is not None:
            delta = Delta(parent=parent.checksum, checksum=self.version.checksum, parts=encoded.parts)
            self._on_delta(self.version.number, delta)
        return self.version

    def _write_owed_snapshot(self) -> None:
        if self._is_snapshot_owed:
            self._write_snapshot()

    @override
    def _first_shards(self) -> PublishedShards:
        if self._export is None:
            return super()._first_shards()
        expected = {
            share.tensor.name: tensor_hash(share.bits(), share.tensor.shape)
            for share in self._share_of(self._agreed_tensors())
        }
        fixed = self._share_of(self._context.transform.apply(self._export.fixed_tensors()))
        with self._export.reading() as shards:
            published = PublishedShards(shards, fixed)
        self._check_against_whole_export(published.hashes(), expected)
        return published

    def _check_against_whole_export(self, of_shards: dict[str, int], of_whole_tensors: dict[str, int]) -> None:
        """Fail on every rank unless the hashes of all ranks' shards add up to those of the whole tensors."""
        surplus = Counter[str]()
        by_rank = self.ranks.gather((of_shards, of_whole_tensors), tuple[dict[str, int], dict[str, int]])
        for shard_hashes, whole_hashes in by_rank:
            surplus.update(shard_hashes)
            surplus.subtract(whole_hashes)
        wrong = [name for name, hashed in surplus.items() if hashed % HASH_MODULUS or name not in self.layout]
        wrong = self.ranks.share(wrong, list[str])
        if wrong:
            raise LongreinError(
                f"The ranks' shards of {min(wrong)} are not the tensor that the backend exports, so engines would not "
                "get the trainer's weights. Please report this model and layout, and try another trainer.backend."
            )

    def _buckets(self) -> Iterator[list[str]]:
        names: list[str] = []
        elements = 0
        for name, layout in self.layout.items():
            names.append(name)
            elements += math.prod(layout.shape)
            if elements >= BUCKET_ELEMENTS:
                yield names
                names = []
                elements = 0
        yield names

    def _joined(self, names: list[str]) -> Iterator[NamedTensor]:
        """Send this rank's shards of some tensors to rank 0, which puts the tensors together and yields them."""
        shards = [(box, bits.tobytes()) for name in names for box, bits in self._published.of_tensor(name)]
        by_rank = self.ranks.gather(shards, list[tuple[Box, bytes]])
        if not self._writes_store:
            return
        tensors = {name: np.zeros(self.layout[name].shape, bits_dtype(self.layout[name].dtype)) for name in names}
        for rank_shards in by_rank:
            for box, data in rank_shards:
                tensor = tensors[box.name]
                tensor[box.slices] = np.frombuffer(data, tensor.dtype).reshape(box.size)
        for name, tensor in tensors.items():
            yield NamedTensor(name=name, dtype=self.layout[name].dtype, shape=tensor.shape, source=tensor.ravel())
