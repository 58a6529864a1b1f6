"""How much training on the tree saves, and how its time and memory grow."""

import random
import statistics
import tempfile
import time
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.support.memory import peak, resident
from benchmarks.support.models import GPU, SHAPE_1B, SMALL, apart, random_llama
from benchmarks.support.report import Report
from longrein.models.files import ModelFiles
from longrein.trainer.backends.fsdp import FsdpBackend
from longrein.trainer.backends.logprobs import token_scores
from longrein.trainer.backends.parallel_dims import ParallelDims, join
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import TreePacker
from longrein.trainer.targets import Batch, LossInputs, Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS, TURNS, PROMPT, SAMPLED, OBSERVED = 8, 10, 1000, 30, 30


def rollouts(count):
    rng = random.Random(0)
    prompt = rng.choices(range(8192), k=PROMPT)
    return [np.array(prompt + rng.choices(range(8192), k=TURNS * (SAMPLED + OBSERVED)), "<i4") for _ in range(count)]


def batch_of(episodes, turns=range(TURNS)):
    """A turn is an observation and then a reply."""
    ends = [PROMPT + (turn + 1) * (SAMPLED + OBSERVED) for turn in turns]
    sampled = torch.cat([torch.arange(end - SAMPLED, end) for end in ends])
    places = torch.arange(len(episodes) * len(sampled)).view(len(episodes), -1)
    samples = [Sample(ids[: ends[-1] - 1], sampled - 1, own) for ids, own in zip(episodes, places, strict=True)]
    tokens = torch.cat([torch.tensor(ids).long()[sampled] for ids in episodes])
    return Batch(samples, LossInputs(tokens, torch.ones(len(tokens)), places.ravel() // len(sampled)))


def lone_token():
    zero = torch.zeros(1, dtype=torch.long)
    return Batch([Sample(np.zeros(1, "<i4"), zero, zero)], LossInputs(zero, torch.ones(1), zero))


def timed(policy, batches):
    started = time.perf_counter()
    for batch in batches:  # Each ends by copying its scores to the host, so a GPU has finished.
        policy.forward_backward(batch, lambda logprobs, *_: -logprobs.sum())
    return time.perf_counter() - started


def policies(folder, budget):
    """One that trains on trees, and one that takes a sequence at a time through the model's own causal attention."""
    config = BackendConfig(micro_batch_tokens=budget)
    world = ParallelDims(config, join(f"file://{tempfile.mkdtemp()}/meet", 0, 1, 0))
    yield FsdpBackend(folder, config, world)
    with patch("longrein.trainer.backends.fsdp.tree_obstacle", return_value="It is the baseline"):
        yield FsdpBackend(folder, config, world)


def speed(folder):
    """The medians of rounds in which the three take turns. The baselines are one rollout, times eight."""
    (tree, plain), episodes = policies(folder, 8192), rollouts(ROLLOUTS)
    calls = [batch_of(episodes[:1], [turn]) for turn in range(TURNS)]
    ways = [(tree, [batch_of(episodes)], 1), (plain, [batch_of(episodes[:1])], ROLLOUTS), (plain, calls, ROLLOUTS)]
    for policy, batches, _ in ways:  # Gradients are allocated, and on a GPU kernels are compiled.
        timed(policy, batches if GPU else [lone_token()])
    rounds = [[times * timed(policy, batches) for policy, batches, times in ways] for _ in range(9 if GPU else 3)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def growth(folder, count, budget):
    """The tree's tokens, the seconds, and the memory that a step adds at its peak."""
    tree, batch = next(policies(folder, budget)), batch_of(rollouts(count))
    timed(tree, [batch] if GPU else [lone_token()])
    before = resident(on_gpu=GPU)
    seconds = min(timed(tree, [batch]) for _ in range(3))
    return len(TreePacker(batch.samples)), seconds, peak(on_gpu=GPU) - before


def logprob_memory():
    """Forward and backward, with the head and its gradient."""
    device, before = "cuda" if GPU else "cpu", resident(on_gpu=GPU)
    dtype = torch.bfloat16 if GPU else torch.float32
    hidden = torch.randn(16_384, 576, device=device, dtype=dtype).requires_grad_()
    head = torch.randn(150_000, 576, device=device, dtype=dtype).div_(24).requires_grad_()
    tokens = torch.randint(150_000, [len(hidden)], device=device)
    logprobs, entropies = token_scores(hidden, head, tokens, torch.ones(len(hidden), device=device))
    (logprobs + entropies).sum().backward()
    return peak(on_gpu=GPU) - before


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        # A GPU machine may have no network, and the weights' values change no timing.
        folder = random_llama(f"{scratch}/1B", SHAPE_1B) if GPU else ModelFiles.find(MODEL, weights=True).folder
        tree, episodes, calls = apart(speed, folder)
        report.note(f"Seconds: {tree:.3g} as a tree, {episodes:.3g} by episode and {calls:.3g} by call.")
        report.at_least("speed of the tree over one sample per call", calls / tree, 12)
        report.at_least("speed of the tree over one sample per episode", episodes / tree, 1.7)
        small = random_llama(f"{scratch}/small", SMALL)
        cases = ((ROLLOUTS, 6000), (10 * ROLLOUTS, 6000), (10 * ROLLOUTS, 3000))
        few, many, halved = (apart(growth, small, *case) for case in cases)
        for (count, budget), (tokens, seconds, memory) in zip(cases, (few, many, halved), strict=True):
            report.note(f"{count} rollouts, budget {budget}: {tokens} tokens, {seconds:.3g} s, {memory / 1e6:.0f} MB.")
        report.at_most(
            "ten times the rollouts: time for each token of the tree", many[1] / many[0] * few[0] / few[1], 1.3
        )
        report.at_most("ten times the rollouts: peak memory", many[2] / few[2], 1.3)
        report.at_most("half the budget: peak memory", halved[2] / many[2], 0.75)
    report.at_most("GB for the logprobs of 16k tokens in a 150k vocabulary", apart(logprob_memory) / 1e9, 1.5)
    report.finish()


if __name__ == "__main__":
    main()
