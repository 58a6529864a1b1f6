"""Promise 6 when the ranks publish their own shards while the next step trains, in each way to divide a model."""

import dataclasses
import functools
import itertools
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
import zstandard

from longrein.trainer.backends.torch_common.tensors import named
from longrein.weights.background import BackgroundPublisher
from longrein.weights.export import Bf16Export
from longrein.weights.local_checkpoint import LocalCheckpoint, bits_dtype
from longrein.weights.publisher import PublisherContext
from longrein.weights.store import WeightStore
from tests.support.models import write_model
from tests.trainer.episodes import Call
from tests.trainer.ranks import batch_of, configured, on_ranks_by_name, slow_unless, sum_of_scores

MEGATRON = {"backend": "megatron"}
LAYOUTS = {
    "fsdp": {"ranks": 2},
    "fsdp, tensor": {"ranks": 4, "tensor_parallel": 2},
    "fsdp, experts": {"ranks": 4, "expert_parallel": 2},
    "megatron, tensor": MEGATRON | {"ranks": 2, "tensor_parallel": 2, "expert_parallel": 2},
    "megatron, pipeline": MEGATRON | {"ranks": 4, "pipeline_parallel": 2},
}
CASES = {"whole": ({}, None), "lora": ({"lora": {"rank": 3}}, None), "blocks": ({}, 24)}
"""The keys of [trainer], and the side of the transform's blocks. Ranks cut the model's matrices at multiples of 8."""
GROUPS = [[([Call([5, 6, 7], list(range(10, 22)))], 1.0), ([Call([5, 6, 7], list(range(30, 42)))], 0.0)]]


class BlockMaxima(Bf16Export):
    """A transform that, as a quantizer does, adds a tensor with one number for each square block of a matrix."""

    def __init__(self, side):
        self.side = side

    def maxima(self, matrix):
        return torch.nn.functional.max_pool2d(matrix[None].float(), self.side, ceil_mode=True)[0]

    def apply(self, tensors):
        for tensor in tensors:
            yield tensor
            if self.block_shape(tensor.name, tensor.shape):
                matrix = torch.from_numpy(tensor.bits).view(torch.bfloat16).view(tensor.shape)
                yield named(f"{tensor.name}_max", self.maxima(matrix))

    def block_shape(self, name, shape):
        return (self.side, self.side) if name.endswith("_proj.weight") else None

    def apply_to_shard(self, shard):
        yield shard
        if self.block_shape(shard.name, shard.shape):
            yield dataclasses.replace(
                shard,
                name=f"{shard.name}_max",
                shape=tuple(-(-size // self.side) for size in shard.shape),
                offset=tuple(start // self.side for start in shard.offset),
                values=self.maxima(shard.values),
            )


def publishes_while_training(runtime, layout, model, table, block_side, folder):
    """Take three steps. The reading of each version is held back until well after the next step's passes have ended."""
    torch.manual_seed(0)
    policy = configured(runtime, layout, table).load_model(model)
    context = PublisherContext(
        store=WeightStore(folder),
        scratch=folder,
        snapshot_every=2,
        export_weights=policy.export_weights,
        collectives=runtime.collectives,
        transform=BlockMaxima(block_side) if block_side else Bf16Export(),
        export_shards=policy.export_shards,
    )
    changed = []

    def count_changes(number, delta):
        """Unpacked, a change takes 8 bytes for its place, and those of its element."""
        for name, parts in delta.parts.items():
            width = bits_dtype(publisher.layout[name].dtype).itemsize
            changed.extend(zstandard.frame_content_size(part) // (8 + width) for part in parts)

    with patch("longrein.trainer.backends.torch_common.sharded_export.PIECE_ELEMENTS_ON_CPU", 500):
        publisher = BackgroundPublisher(context, count_changes)
    publisher.start(0)

    exports = []
    for step in range(3):
        exports.append({tensor.name: tensor.bits.copy() for tensor in context.tensors()})
        may_read = threading.Event()
        publisher.submit(functools.partial(may_read.wait, 60))
        with patch.object(policy._export, "whole_tensors", side_effect=AssertionError):
            version = publisher.begin(step + 1)
        policy.forward_backward(batch_of(GROUPS), sum_of_scores)
        assert not version.done()
        threading.Timer(0.1, may_read.set).start()
        policy.optim_step(1e-2)
    publisher.idle().result()
    return exports, runtime.collectives.gather(sum(changed), int)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
    model = write_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **sizes)

    @functools.cache
    def in_layout(layout):
        folders = {case: tmp_path_factory.mktemp("weights") for case in CASES}
        cases = {case: (publishes_while_training, model, *CASES[case], folders[case]) for case in CASES}
        results = on_ranks_by_name(LAYOUTS[layout], cases)
        return {case: (WeightStore(folders[case]), *results[case]) for case in CASES}

    return in_layout


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", [slow_unless(layout == "fsdp", layout) for layout in LAYOUTS])
def test_each_version_is_the_whole_export_from_before_the_next_step(outcomes, layout, case, tmp_path):
    store, exports, changed_by_rank = outcomes(layout)[case]
    replica = store.materialize(0, tmp_path / "replica")
    for number, export in enumerate(exports, 1):
        replica.apply(store.delta(number), store.version(number).checksum)
        assert {digest.name for digest in replica.digests()} == export.keys()
        assert [name for name, bits in export.items() if not np.array_equal(replica.bits(name), bits)] == []
    snapshot = LocalCheckpoint(store.snapshot(2))
    assert all(np.array_equal(snapshot.bits(name), bits) for name, bits in exports[1].items())

    changed = sum((old[name] != new[name]).sum() for old, new in itertools.pairwise(exports) for name in old)
    assert sum(changed_by_rank) == changed
    assert min(changed_by_rank) > 0.4 * changed / len(changed_by_rank)
