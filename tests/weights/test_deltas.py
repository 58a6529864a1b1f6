import json

import numpy as np
import pytest
import safetensors.numpy

from longrein.testing.single_rank import single_rank_publisher
from longrein.types.errors import LongreinError
from longrein.weights import codec
from longrein.weights.codec import CorruptWeights, TensorChange
from longrein.weights.local_checkpoint import LocalCheckpoint, NamedTensor
from longrein.weights.store import WeightStore


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("share", [0.001, 0.3, 1.0])
def test_a_delta_restores_every_bit_pattern(dtype, share):
    rng = np.random.default_rng(0)
    old, other = rng.integers(0, np.iinfo(dtype).max, (2, 20_000), dtype, endpoint=True)
    new = np.where(rng.random(len(old)) < share, other, old)
    changed = np.flatnonzero(old != new)
    part = codec.encode(TensorChange(name="a", indices=changed, old=old[changed], new=new[changed]))
    decoded = codec.decode("a", old, [part])
    old[decoded.indices] = decoded.new
    assert np.array_equal(old, new)


@pytest.mark.parametrize(
    ("dtype", "source", "message"),
    [
        ("BF16", np.zeros(6, np.float32), r"array of 6 uint16, not float32 \[6\]"),
        ("BF16", np.zeros(6, np.float16), r"array of 6 uint16, not float16 \[6\]"),
        ("BF16", np.zeros((2, 3), np.uint16), r"flat NumPy array of 6 uint16, not uint16 \[2, 3\]"),
        ("bfloat16", np.zeros(6, np.uint16), "Choose from: .*BF16"),
    ],
)
def test_an_export_that_is_not_a_tensors_bits_is_refused_before_any_version(tmp_path, dtype, source, message):
    store = WeightStore(tmp_path / "weights")
    publisher = single_rank_publisher(store, tmp_path, 9, lambda: [NamedTensor("head", dtype, (2, 3), source)])
    with pytest.raises(LongreinError, match=f"The exported tensor head .*{message}"):
        publisher.start(0)
    assert not store.numbers()


def tensors(state):
    return [NamedTensor(name, "F16", bits.shape, bits.ravel().copy()) for name, bits in state.items()]


def history(tmp_path, steps, snapshot_every=4):
    rng = np.random.default_rng(1)
    states = [{name: rng.integers(0, 2**16, (40, 50), np.uint16) for name in "ab"}]
    store = WeightStore(tmp_path / "weights")
    publisher = single_rank_publisher(store, tmp_path, snapshot_every, lambda: tensors(states[-1]))
    publisher.start(0)
    for _ in range(steps):
        states.append({name: bits + (rng.random(bits.shape) < 0.02) for name, bits in states[-1].items()})
        publisher.publish(len(states) - 1)
    return store, states


def test_every_version_is_rebuilt_bit_for_bit_from_any_other(tmp_path):
    store, states = history(tmp_path, 10)
    replica = None
    for number in (7, 8, 3, 10, 0, 1):
        replica = store.materialize(number, tmp_path / "copy", replica)
        for name, values in safetensors.numpy.load_file(tmp_path / "copy").items():
            assert np.array_equal(values.view(np.uint16), states[number][name])


def test_a_new_replica_starts_from_the_nearest_snapshot(tmp_path):
    store, _ = history(tmp_path, 10)
    assert [path.name for _, path in store.files_to_reach(10, None)] == [
        "000008.safetensors",
        "000009.delta",
        "000010.delta",
    ]


def test_a_damaged_delta_changes_nothing_or_is_exact(tmp_path):
    store, _ = history(tmp_path, 1)
    delta = store.delta(1).read_bytes()
    refused = 0
    after = store.materialize(1, tmp_path / "after").path.read_bytes()
    for place in range(0, len(delta), 3):
        replica = store.materialize(0, tmp_path / "copy")
        before = replica.path.read_bytes()
        (tmp_path / "bad").write_bytes(delta[:place] + bytes([delta[place] ^ 4]) + delta[place + 1 :])
        try:
            replica.apply(tmp_path / "bad", store.version(1).checksum)
            assert replica.path.read_bytes() == after
        except LongreinError:
            refused += 1
            assert replica.path.read_bytes() == before
    assert refused > len(delta) // 6


@pytest.mark.parametrize("number", [1, 3])
def test_a_repeated_or_skipped_delta_is_refused(tmp_path, number):
    store, _ = history(tmp_path, 3)
    replica = store.materialize(1, tmp_path / "copy")
    with pytest.raises(CorruptWeights, match="other weights"):
        replica.apply(store.delta(number), store.version(number).checksum)
    assert LocalCheckpoint(tmp_path / "copy").checksum == store.version(1).checksum


def test_a_resume_never_uses_a_number_again(tmp_path):
    store, states = history(tmp_path, 5)
    held = [states[2]]
    publisher = single_rank_publisher(store, tmp_path, 4, lambda: tensors(held[-1]))
    restored = publisher.start(2)
    held.append(states[0])
    version = publisher.publish(3)
    assert [(each.number, each.parent, each.step) for each in (restored, version)] == [(6, 2, 2), (7, 6, 3)]
    assert store.materialize(6, tmp_path / "restored.safetensors").checksum == store.version(2).checksum


def test_a_resume_from_other_weights_is_refused(tmp_path):
    store, states = history(tmp_path, 2)
    with pytest.raises(LongreinError, match="not this run's version 2"):
        single_rank_publisher(store, tmp_path, 4, lambda: tensors(states[1])).start(2)


def test_a_version_from_a_later_release_is_named_as_such(tmp_path):
    store, _ = history(tmp_path, 1)
    record = store.folder / "000001.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 9}))
    with pytest.raises(LongreinError, match="has format 9"):
        store.version(1)


def test_pruning_keeps_the_last_snapshots_and_what_a_spared_version_rests_on(tmp_path):
    store, _ = history(tmp_path, 14)
    store.prune(2, spared=[1])
    assert store.kept() == {0, 1, *range(8, 15)} and store.numbers() == list(range(15))
    assert len(list(store.folder.glob("*.delta"))) == 8
    assert store.materialize(1, tmp_path / "copy").checksum == store.version(1).checksum
