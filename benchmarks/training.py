"""How much training on the tree saves when a harness only appends, and how its time and memory grow."""

import tempfile

import torch

from benchmarks.support.memory import peak, resident
from benchmarks.support.models import GPU, SMALL, apart, random_llama
from benchmarks.support.report import Report
from benchmarks.support.rollouts import (
    ROLLOUTS,
    TURNS,
    batch_of,
    median_seconds,
    model_to_time,
    rollouts,
    step_cost,
    tree_and_plain_models,
)
from longrein.runtime.accelerator import default_device
from longrein.trainer.backends.torch_common.logprobs import token_scores
from longrein.trainer.config import BackendConfig


def time_tree_and_baselines(folder):
    """Time the whole group as a tree, and one of its rollouts as one sequence and as a sequence for each call."""
    tree, plain = tree_and_plain_models(folder)
    episodes = rollouts(ROLLOUTS)
    calls = [batch_of(episodes[:1], [turn]) for turn in range(TURNS)]
    return median_seconds(
        {"tree": (tree, [batch_of(episodes)]), "episode": (plain, [batch_of(episodes[:1])]), "calls": (plain, calls)}
    )


def logprob_memory():
    """Return the bytes that a forward and backward pass of the logprobs take, with the head and its gradient."""
    device = default_device()
    dtype = torch.bfloat16 if GPU else torch.float32
    before = resident(on_gpu=GPU)
    hidden = torch.randn(16_384, 576, device=device, dtype=dtype).requires_grad_()
    head = torch.randn(150_000, 576, device=device, dtype=dtype).div_(24).requires_grad_()
    tokens = torch.randint(150_000, [len(hidden)], device=device)
    logprobs, entropies = token_scores(hidden, head, tokens, torch.ones(len(hidden), device=device))
    (logprobs + entropies).sum().backward()
    return peak(on_gpu=GPU) - before


def report_speed(report, folder):
    seconds = apart(time_tree_and_baselines, folder)
    tree = seconds["tree"]
    by_episode = ROLLOUTS * seconds["episode"]
    by_call = ROLLOUTS * seconds["calls"]
    report.note(f"Seconds: {tree:.3g} as a tree, {by_episode:.3g} by episode and {by_call:.3g} by call.")
    report.at_least("speed of the tree over one sequence for each episode", by_episode / tree, 1.7)
    report.at_least("speed of the tree over recomputing every call", by_call / tree, 12)


def report_growth(report, folder):
    def measure(count, budget):
        cost = apart(step_cost, folder, BackendConfig(micro_batch_tokens=budget), batch_of(rollouts(count)))
        report.note(f"{count} rollouts, budget {budget}: {cost}.")
        return cost

    few = measure(ROLLOUTS, 6000)
    many = measure(10 * ROLLOUTS, 6000)
    halved = measure(10 * ROLLOUTS, 3000)
    slowdown = (many.seconds / many.tokens) / (few.seconds / few.tokens)
    report.at_most("ten times the rollouts: time for each token of the tree", slowdown, 1.3)
    report.at_most("ten times the rollouts: peak memory", many.peak_bytes / few.peak_bytes, 1.3)
    report.at_most("half the budget: peak memory", halved.peak_bytes / many.peak_bytes, 0.75)


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        report_speed(report, model_to_time(scratch))
        report_growth(report, random_llama(f"{scratch}/small", SMALL))
    report.at_most("GB for the logprobs of 16k tokens in a 150k vocabulary", apart(logprob_memory) / 1e9, 1.5)
    report.finish()


if __name__ == "__main__":
    main()
