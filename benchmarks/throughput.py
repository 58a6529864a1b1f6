"""Tokens a second of whole updates on one rank, in each backend. On a GPU the model has 1.2B parameters."""

import statistics
import tempfile
import time

import torch

from benchmarks.support.models import GPU, SHAPE_1B, SMALL, apart, random_llama
from benchmarks.support.report import Report
from benchmarks.training import batch_of, rollouts
from longrein.trainer.backends.world import World, join
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import Forest
from longrein.trainer.rank import policy_of

BUDGET = 16_384 if GPU else 4096
PEAKS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}
"""Dense bf16 operations a second of the SXM cards, from NVIDIA's data sheets."""


def operations(batch, shape):
    """Forward and backward: six for each weight that a token meets, and twelve a dimension for a pair that attends."""
    trees = Forest(batch.samples).trees(BUDGET, 1)
    width, heads, shared = shape["hidden_size"], shape["num_attention_heads"], shape["num_key_value_heads"]
    weights = width * (2 * 64 * (heads + shared) + 3 * shape["intermediate_size"])
    layer = sum(6 * weights * len(tree) + 12 * 64 * heads * int((tree.depths + 1).sum()) for tree in trees)
    return shape["num_hidden_layers"] * layer + 6 * width * shape["vocab_size"] * len(batch.targets)


def update_seconds(folder, backend, batch):
    config, times = BackendConfig(backend=backend, micro_batch_tokens=BUDGET), []
    policy = policy_of(folder, config, World(config, join(f"file://{folder}/{backend}", 0, 1, 0)))
    for _ in range(7):
        started = time.perf_counter()
        output = policy.forward_backward(batch, lambda logprobs, *_: -logprobs.sum())
        policy.optim_step(1e-6)
        if GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:]), output.computed_tokens


def main():
    report, shape, seconds = Report(__doc__), SHAPE_1B if GPU else SMALL, {}
    batch, card = batch_of(rollouts(96 if GPU else 8)), torch.cuda.get_device_name() if GPU else "the CPU"
    peak = next((peak for name, peak in PEAKS.items() if name in card), None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_llama(scratch, shape)
        for backend in ("fsdp", "megatron"):
            seconds[backend], tokens = apart(update_seconds, folder, backend, batch)
            rate = operations(batch, shape) / seconds[backend]
            use = f", an MFU of {rate / peak:.0%}" if peak else ""
            report.note(
                f"{backend} on {card}: {tokens / seconds[backend]:.0f} tokens and {rate:.3g} operations a second{use}."
            )
    report.at_least("Megatron's speed over FSDP's", seconds["fsdp"] / seconds["megatron"], 0.8)
    report.finish()


if __name__ == "__main__":
    main()
