"""Checksums that follow from changes, and versions that are made from boxes of tensors."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from longrein.types.errors import LongreinError
from longrein.weights import checksums, codec
from longrein.weights.background import BackgroundPublisher
from longrein.weights.codec import CorruptWeights, TensorChange
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.publisher import PublisherContext, SingleRank
from longrein.weights.shards import Box
from longrein.weights.store import WeightStore
from longrein.weights.tensor_shards import TensorShard, changes_on_device


def splitmix64(state):
    """Vigna's reference generator, in Python's integers."""
    while True:
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        mixed = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        yield mixed ^ mixed >> 31


def hash_as_documented(tensor):
    matrix = np.atleast_1d(tensor).reshape(-1, tensor.shape[-1] if tensor.shape else 1).tolist()
    total = 0
    for row, row_weight in zip(matrix, splitmix64(0), strict=False):
        for element, column_weight in zip(row, splitmix64(2**63), strict=False):
            total += element * (row_weight | 1) * (column_weight | 1)
    return total % 2**64


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("shape", [(), (7,), (5, 9), (3, 4, 5)])
def test_a_hash_is_the_documented_sum_whether_it_is_taken_whole_or_from_a_change(dtype, shape):
    assert next(splitmix64(0)) == 0xE220A8397B1DCDAF  # The generator's published first output.
    rng = np.random.default_rng(0)
    old, other = rng.integers(0, np.iinfo(dtype).max, (2, int(np.prod(shape))), dtype, endpoint=True)
    indices = np.arange(0, len(old), 3)
    new = old.copy()
    new[indices] = other[indices]
    change = TensorChange(name="a", indices=indices, old=old[indices], new=new[indices])
    before = checksums.tensor_hash(old, shape)
    assert before == hash_as_documented(old.reshape(shape))
    assert (before + checksums.hash_increase(change, shape)) % 2**64 == hash_as_documented(new.reshape(shape))


def test_any_box_knows_its_elements_places_and_their_part_of_the_hash():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = tuple(rng.integers(1, 6, rng.integers(1, 5)).tolist())
        offset = tuple(rng.integers(0, shape).tolist())
        size = tuple(rng.integers(1, np.subtract(shape, offset), endpoint=True).tolist())
        box = Box(name="a", shape=shape, offset=offset, size=size)
        places = np.arange(np.prod(shape)).reshape(shape)[box.slices].ravel()
        assert np.array_equal(box.in_whole_tensor(np.arange(len(places))), places)
        only_the_box = np.zeros(shape, np.uint16)
        only_the_box[box.slices] = rng.integers(0, 2**16, size)
        assert checksums.box_hash(only_the_box[box.slices].ravel(), shape, box.slices) == hash_as_documented(
            only_the_box
        )


def test_two_parts_that_change_one_element_are_refused():
    old = np.zeros(4, np.uint16)
    part = codec.encode(TensorChange(name="a", indices=np.array([2]), old=old[:1], new=old[:1] + 1))
    with pytest.raises(CorruptWeights, match="twice"):
        codec.decode("a", old, [part, part])


def test_the_comparison_for_a_gpu_goes_by_bits():
    old = torch.tensor([0.0, float("nan"), 1.0, -2.0]).bfloat16().view(torch.uint16).numpy()
    new = torch.tensor([-0.0, float("nan"), 1.0, -3.0]).bfloat16().view(torch.int16)
    indices, bits = changes_on_device(old, new)
    assert indices.tolist() == [0, 3] and bits.tolist() == [0x8000, 0xC040]


class TwoHalves:
    """A `ShardedExport` of one matrix, as its left and right columns. It is read only while `may_read` is set."""

    ranks = SingleRank()
    seconds_held = 0.0

    def __init__(self):
        self.matrix = torch.arange(24.0).view(4, 6).bfloat16()
        self.first_columns = [3, 0]
        self.may_read = threading.Event()
        self.may_read.set()
        self.readings_ended = 0

    def whole(self):
        return [NamedTensor("a", "BF16", (4, 6), self.matrix.view(torch.uint16).numpy().ravel())]

    def fixed_tensors(self):
        return []

    @contextmanager
    def reading(self):
        try:
            assert self.may_read.wait(10)
            yield [
                TensorShard(name="a", shape=(4, 6), offset=(0, first), values=self.matrix[:, first : first + 3])
                for first in self.first_columns
            ]
        finally:
            self.readings_ended += 1


def publisher_of(export, folder, **hooks):
    context = PublisherContext(
        store=WeightStore(folder),
        scratch=folder,
        snapshot_every=2,
        export_weights=export.whole,
        collectives=SingleRank(),
        export_shards=lambda _: export,
    )
    return BackgroundPublisher(context, **hooks)


def test_a_version_is_made_after_begin_has_returned_and_its_snapshot_needs_no_model(tmp_path):
    export = TwoHalves()
    store = WeightStore(tmp_path)
    deltas = {}
    publisher = publisher_of(export, tmp_path, on_delta=deltas.__setitem__)
    publisher.start(0)
    export.matrix[1:3, 2:4] = -1
    expected = export.whole()[0].bits.copy()
    export.may_read.clear()
    version = publisher.begin(1)
    assert not version.done() and store.numbers() == [0]
    export.may_read.set()
    assert version.result() == store.version(1)
    changes = [codec.decode("a", expected, [part]) for part in deltas[1].parts["a"]]
    assert [change.indices.tolist() for change in changes] == [[9, 15], [8, 14]]
    assert np.array_equal(store.materialize(1, tmp_path / "by-delta").bits("a"), expected)

    export.matrix.zero_()
    publisher.snapshot()
    store.delta(1).unlink()
    assert np.array_equal(store.materialize(1, tmp_path / "by-snapshot").bits("a"), expected)


def test_shards_that_miss_a_part_of_the_export_stop_the_run_before_any_version(tmp_path):
    export = TwoHalves()
    export.first_columns = [0]
    with pytest.raises(LongreinError, match="shards of a are not the tensor"):
        publisher_of(export, tmp_path).start(0)
    assert not WeightStore(tmp_path).numbers()


def test_a_snapshot_that_fails_in_the_background_fails_all_later_work_and_frees_the_weights(tmp_path, monkeypatch):
    export = TwoHalves()
    publisher = publisher_of(export, tmp_path)
    publisher.start(0)

    def disk_is_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("longrein.weights.publisher.write_snapshot", disk_is_full)
    assert publisher.begin(2).result().number == 1
    for later_work in (publisher.begin(3), publisher.idle()):
        with pytest.raises(OSError, match="No space"):
            later_work.result(10)
    assert export.readings_ended == 3 and WeightStore(tmp_path).numbers() == [0, 1]
