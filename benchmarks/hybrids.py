"""How much training on the tree saves for a model with linear attention, and how its time and memory grow."""

import tempfile
from pathlib import Path

from benchmarks.support.models import GPU, apart
from benchmarks.support.report import Report
from benchmarks.support.rollouts import (
    ROLLOUTS,
    batch_of,
    median_seconds,
    rollouts,
    step_cost,
    tree_and_plain_models,
)
from longrein.trainer.config import BackendConfig
from tests.support.models import write_model

HYBRID_LAYERS = ["linear_attention", "linear_attention", "linear_attention", "full_attention"]
WIDTH = 8 if GPU else 1
"""The model's widths, in sixteenths of those of Qwen3.5-9B. Its heads have their real sizes."""


def random_qwen3_5(folder, layer_types):
    return write_model(
        Path(folder),
        "qwen3_5_text",
        layer_types=layer_types,
        num_hidden_layers=len(layer_types),
        vocab_size=8192,
        hidden_size=256 * WIDTH,
        intermediate_size=768 * WIDTH,
        num_attention_heads=WIDTH,
        num_key_value_heads=max(1, WIDTH // 4),
        head_dim=256,
        linear_num_key_heads=WIDTH,
        linear_num_value_heads=2 * WIDTH,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        max_position_embeddings=32768,
        initializer_range=0.02,
    )


def time_tree_and_baseline(folder):
    """Time the whole group as a tree, and one of its rollouts as one sequence. Both use the same linear kernels."""
    tree, plain = tree_and_plain_models(folder)
    episodes = rollouts(ROLLOUTS)
    return median_seconds({"tree": (tree, [batch_of(episodes)]), "episode": (plain, [batch_of(episodes[:1])])})


def report_speed(report, folder):
    seconds = apart(time_tree_and_baseline, folder)
    by_episode = ROLLOUTS * seconds["episode"]
    report.note(f"Seconds: {seconds['tree']:.3g} as a tree and {by_episode:.3g} by episode.")
    report.at_least("speed of the tree over one sequence for each episode", by_episode / seconds["tree"], 1.4)


def growth_per_token(report, folder):
    """Return by what factors time and peak memory for each token grow when two rollouts are ten times as long."""
    config = BackendConfig(micro_batch_tokens=32768, activation_checkpointing=True)
    costs = []
    for stretch in (1, 10):
        batch = batch_of(rollouts(2, stretch=stretch), stretch=stretch)
        costs.append(apart(step_cost, folder, config, batch))
        report.note(f"{folder.name}, {stretch} times the length: {costs[-1]}.")
    short, long = costs
    tokens = long.tokens / short.tokens
    return long.seconds / short.seconds / tokens, long.peak_bytes / short.peak_bytes / tokens


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        report_speed(report, random_qwen3_5(f"{scratch}/eight layers", 2 * HYBRID_LAYERS))
        time, memory = growth_per_token(report, random_qwen3_5(f"{scratch}/linear layers", HYBRID_LAYERS[:3]))
        report.at_most("ten times the length, linear layers: time for each token", time, 1.3)
        report.at_most("ten times the length, linear layers: memory for each token", memory, 1.3)
        time, memory = growth_per_token(report, random_qwen3_5(f"{scratch}/hybrid", HYBRID_LAYERS))
        report.note(f"With full attention, whose work is quadratic, time for each token grows {time:.3g} times.")
        report.at_most("ten times the length, whole hybrid: memory for each token", memory, 1.3)
    report.finish()


if __name__ == "__main__":
    main()
