"""Tokens a second of whole updates on one rank, in each backend. On a GPU the model has 1.2B parameters."""

import statistics
import tempfile
import time

import torch

from benchmarks.support.models import GPU, SHAPE_1B, SMALL, apart, random_llama
from benchmarks.support.report import Report
from benchmarks.support.rollouts import batch_of, negative_logprobs, rollouts, start_backend
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import TreePacker

BUDGET = 16_384 if GPU else 4096
BACKENDS = ("fsdp", "megatron")
ROUNDS = 1 if GPU else 7
"""A shared CPU's speed drifts by more than the backends differ, so there they take turns."""
PEAKS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}
"""Dense bf16 operations a second of the SXM cards, from NVIDIA's data sheets."""


def operations(batch, shape):
    """Forward and backward: six for each weight that a token meets, and twelve a dimension for a pair that attends."""
    trees = TreePacker(batch.samples).trees(BUDGET, 1)
    width = shape["hidden_size"]
    heads = shape["num_attention_heads"]
    weights = width * (2 * 64 * (heads + shape["num_key_value_heads"]) + 3 * shape["intermediate_size"])
    layer = sum(6 * weights * len(tree) + 12 * 64 * heads * int((tree.position_ids + 1).sum()) for tree in trees)
    return shape["num_hidden_layers"] * layer + 6 * width * shape["vocab_size"] * len(batch.tokens)


def update_seconds(folder, backend, batch):
    policy = start_backend(BackendConfig(backend=backend, micro_batch_tokens=BUDGET)).load_model(folder)
    times = []
    for _ in range(7):
        started = time.perf_counter()
        output = policy.forward_backward(batch, negative_logprobs)
        policy.optim_step(1e-6)
        if GPU:
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:]), output.computed_tokens


def main():
    report = Report(__doc__)
    shape = SHAPE_1B if GPU else SMALL
    batch = batch_of(rollouts(96 if GPU else 8))
    card = torch.get_device_module().get_device_name() if GPU else "the CPU"
    peak = next((peak for name, peak in PEAKS.items() if name in card), None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_llama(scratch, shape)
        rounds = [[apart(update_seconds, folder, backend, batch) for backend in BACKENDS] for _ in range(ROUNDS)]
    for backend, runs in zip(BACKENDS, zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(seconds for seconds, _ in runs)
        tokens = runs[0][1]
        rate = operations(batch, shape) / seconds
        use = f", an MFU of {rate / peak:.0%}" if peak else ""
        report.note(f"{backend} on {card}: {tokens / seconds:.0f} tokens and {rate:.3g} operations a second{use}.")
    ratios = [fsdp / megatron for (fsdp, _), (megatron, _) in rounds]
    report.note(f"The rounds' ratios range from {min(ratios):.2f} to {max(ratios):.2f}.")
    report.at_least("Megatron's speed over FSDP's", statistics.median(ratios), 0.8)
    report.finish()


if __name__ == "__main__":
    main()
