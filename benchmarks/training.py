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
from longrein.trainer.backends.base import RankContext
from longrein.trainer.backends.torch_common.logprobs import token_scores
from longrein.trainer.batch import Batch, Cotangents, Sample
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import TreePacker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS, TURNS, PROMPT, SAMPLED, OBSERVED = 8, 10, 1000, 30, 30


def rollouts(count):
    rng = random.Random(0)
    prompt = rng.choices(range(8192), k=PROMPT)
    return [np.array(prompt + rng.choices(range(8192), k=TURNS * (SAMPLED + OBSERVED)), "<i4") for _ in range(count)]


def batch_of(episodes, turns=range(TURNS)):
    """A turn is an observation and then a reply."""
    ends = [PROMPT + (turn + 1) * (SAMPLED + OBSERVED) for turn in turns]
    sampled = np.concatenate([np.arange(end - SAMPLED, end) for end in ends])
    indices = np.arange(len(episodes) * len(sampled)).reshape(len(episodes), -1)
    samples = [
        Sample(ids=ids[: ends[-1] - 1], positions=sampled - 1, target_index=index)
        for ids, index in zip(episodes, indices, strict=True)
    ]
    tokens = np.concatenate([ids[sampled] for ids in episodes]).astype(np.int64)
    return Batch(samples=samples, tokens=tokens, temperatures=np.ones(len(tokens), np.float32))


def lone_token():
    zero = np.zeros(1, np.int64)
    sample = Sample(ids=np.zeros(1, "<i4"), positions=zero, target_index=zero)
    return Batch(samples=[sample], tokens=zero, temperatures=np.ones(1, np.float32))


def negative_logprobs(target_index, logprobs, entropies):
    """The gradient of the sum of the negative logprobs."""
    return Cotangents(scores=-np.ones_like(logprobs))


def start_backend(config):
    """Start the config's backend on one rank, in this process."""
    return config.backend.build(config, RankContext(rendezvous=f"file://{tempfile.mkdtemp()}/rendezvous"))


def timed(policy, batches):
    started = time.perf_counter()
    for batch in batches:  # Each ends by copying its scores to the host, so a GPU has finished.
        policy.forward_backward(batch, negative_logprobs)
    return time.perf_counter() - started


def policies(folder, budget):
    """One that trains on trees, and one that takes a sequence at a time through the model's own causal attention."""
    backend = start_backend(BackendConfig(micro_batch_tokens=budget))
    yield backend.load_model(folder)
    with patch("longrein.trainer.backends.fsdp.model.tree_unsupported_reason", return_value="It is the baseline"):
        yield backend.load_model(folder)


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
