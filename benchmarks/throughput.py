"""Tokens a second and MFU of whole updates on one rank: in each backend, and in plain transformers with packing.

On a GPU the model has 1.2B parameters. Every trainer gets the same episodes, and each of their tokens counts.
"""

import os
import statistics
import tempfile
import time
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.support.models import GPU, SHAPE_1B, SMALL, apart, random_llama
from benchmarks.support.packed_transformers import PackedTransformers
from benchmarks.support.report import Report
from benchmarks.support.rollouts import batch_of, negative_logprobs, rollouts, start_backend
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import TreePacker

BUDGET = 16_384 if GPU else 4096
SHAPE = SHAPE_1B if GPU else SMALL
HEAD_WIDTH = 64
TRAINERS = ("fsdp", "megatron", "transformers")
ROUNDS = int(os.environ.get("THROUGHPUT_ROUNDS", 1 if GPU else 7))
"""A shared CPU's speed drifts by more than the trainers differ, so there they take turns."""
PEAKS = {"A100": 312e12, "H100": 989e12, "H200": 989e12, "B200": 2250e12}
"""Dense bf16 operations a second of the SXM cards, from NVIDIA's data sheets."""
SHARED = "one prompt for all episodes"
UNSHARED = "no shared prefix"


@dataclass(frozen=True, kw_only=True)
class UpdateCost:
    seconds: float
    operations: int


def workloads():
    episodes = rollouts(96 if GPU else 8)
    with_own_start = [np.concatenate([[number], ids[1:]]).astype("<i4") for number, ids in enumerate(episodes)]
    return {SHARED: batch_of(episodes), UNSHARED: batch_of(with_own_start)}


def operations(position_ids, targets):
    """Forward and backward: six for each weight that a token meets, and twelve a dimension for a pair that attends."""
    width = SHAPE["hidden_size"]
    heads = SHAPE["num_attention_heads"]
    weights = width * (2 * HEAD_WIDTH * (heads + SHAPE["num_key_value_heads"]) + 3 * SHAPE["intermediate_size"])
    layer = 6 * weights * len(position_ids) + 12 * HEAD_WIDTH * heads * int((position_ids + 1).sum())
    return SHAPE["num_hidden_layers"] * layer + 6 * width * SHAPE["vocab_size"] * targets


def median_seconds(update, batch):
    """Time an update. The first two are left out, as they allocate and compile."""
    times = []
    for _ in range(7):
        started = time.perf_counter()
        update(batch)
        if GPU:
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def update_costs(folder, trainer):
    """Return the cost of an update on each workload. Its operations are those of the tokens that it computes."""
    if trainer == "transformers":
        update = PackedTransformers(folder, BUDGET).update
    else:
        policy = start_backend(BackendConfig(backend=trainer, micro_batch_tokens=BUDGET)).load_model(folder)

        def update(batch):
            policy.forward_backward(batch, negative_logprobs)
            policy.optim_step(1e-6)

    costs = {}
    for name, batch in workloads().items():
        packer = TreePacker(batch.samples)
        trees = packer.sequences() if trainer == "transformers" else packer.trees(BUDGET, 1)
        position_ids = np.concatenate([tree.position_ids for tree in trees])
        seconds = median_seconds(update, batch)
        costs[name] = UpdateCost(seconds=seconds, operations=operations(position_ids, len(batch.tokens)))
    return costs


def main():
    report = Report(__doc__)
    card = torch.get_device_module().get_device_name() if GPU else "the CPU"
    peak = next((peak for name, peak in PEAKS.items() if name in card), None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_llama(scratch, SHAPE)
        rounds = [{trainer: apart(update_costs, folder, trainer) for trainer in TRAINERS} for _ in range(ROUNDS)]

    for workload, batch in workloads().items():
        tokens = sum(len(sample.ids) for sample in batch.samples)
        report.note(f"On {card}, {tokens:,} tokens with {workload}:")
        for trainer in TRAINERS:
            seconds = statistics.median(costs[trainer][workload].seconds for costs in rounds)
            rate = rounds[0][trainer][workload].operations / seconds
            use = f"an MFU of {rate / peak:.0%}" if peak else f"{rate:.3g} operations a second"
            report.note(f"  {trainer}: {tokens / seconds:,.0f} tokens a second, and {use}.")

    ratios = [costs["fsdp"][SHARED].seconds / costs["megatron"][SHARED].seconds for costs in rounds]
    report.note(f"The rounds' ratios range from {min(ratios):.2f} to {max(ratios):.2f}.")
    report.at_least("Megatron's speed over FSDP's", statistics.median(ratios), 0.8)
    report.finish()


if __name__ == "__main__":
    main()
