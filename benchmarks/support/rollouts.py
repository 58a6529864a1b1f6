"""Made-up rollouts of an agent, and the timing of a backend's gradient on them."""

import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from benchmarks.support.memory import peak, resident
from benchmarks.support.models import GPU, SHAPE_1B, random_llama
from longrein.models.files import ModelFiles
from longrein.trainer.backends.base import RankContext
from longrein.trainer.batch import Batch, Cotangents, Sample
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import TreePacker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS = 8
TURNS = 10
PROMPT_TOKENS = 1000
OBSERVED_TOKENS = 30
SAMPLED_TOKENS = 30
TURN_TOKENS = OBSERVED_TOKENS + SAMPLED_TOKENS


@dataclass(frozen=True, kw_only=True)
class StepCost:
    tokens: int
    seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{self.tokens} tokens, {self.seconds:.3g} s, {self.peak_bytes / 1e6:.0f} MB"


def model_to_time(scratch):
    """Return the model's folder. A GPU machine may have no network, and the weights' values change no timing."""
    if GPU:
        return random_llama(f"{scratch}/1B", SHAPE_1B)
    return ModelFiles.find(MODEL, weights=True).folder


def rollouts(count, turns=TURNS, *, stretch=1):
    """Return the token ids of sequences that share a prompt. A turn is an observation and then a reply.

    With `stretch`, the prompt and each turn are so many times as long.
    """
    rng = random.Random(0)
    prompt = rng.choices(range(8192), k=stretch * PROMPT_TOKENS)
    return [np.array(prompt + rng.choices(range(8192), k=stretch * turns * TURN_TOKENS), "<i4") for _ in range(count)]


def batch_of(sequences, turns=range(TURNS), *, stretch=1):
    """Return a batch that trains on the replies of these turns, in each sequence."""
    ends = [stretch * (PROMPT_TOKENS + (turn + 1) * TURN_TOKENS) for turn in turns]
    sampled = np.concatenate([np.arange(end - stretch * SAMPLED_TOKENS, end) for end in ends])
    indices = np.arange(len(sequences) * len(sampled)).reshape(len(sequences), -1)
    samples = [
        Sample(ids=ids[: ends[-1] - 1], positions=sampled - 1, target_index=index)
        for ids, index in zip(sequences, indices, strict=True)
    ]
    tokens = np.concatenate([ids[sampled] for ids in sequences]).astype(np.int64)
    return Batch(samples=samples, tokens=tokens, temperatures=np.ones(len(tokens), np.float32))


def negative_logprobs(target_index, logprobs, entropies):
    """Return the gradient of the sum of the negative logprobs."""
    return Cotangents(scores=-np.ones_like(logprobs))


def start_backend(config):
    """Start the config's backend on one rank, in this process."""
    return config.backend.build(config, RankContext(rendezvous=f"file://{tempfile.mkdtemp()}/rendezvous"))


def tree_and_plain_models(folder):
    """Load one model that trains on trees, and one that takes a sequence at a time through its own causal attention."""
    backend = start_backend(BackendConfig(micro_batch_tokens=8192))
    tree = backend.load_model(folder)
    with patch("longrein.trainer.backends.fsdp.model.tree_unsupported_reason", return_value="It is the baseline"):
        return tree, backend.load_model(folder)


def gradient_seconds(model, batches):
    started = time.perf_counter()
    for batch in batches:  # Each ends by copying its scores to the host, so a GPU has finished.
        model.forward_backward(batch, negative_logprobs)
    return time.perf_counter() - started


def warm_up(model, batches):
    """Allocate the gradients, and on a GPU compile the kernels."""
    if not GPU:
        zero = np.zeros(1, np.int64)
        sample = Sample(ids=np.zeros(1, "<i4"), positions=zero, target_index=zero)
        batches = [Batch(samples=[sample], tokens=zero, temperatures=np.ones(1, np.float32))]
    gradient_seconds(model, batches)


def step_cost(folder, config, batch):
    model = start_backend(config).load_model(folder)
    warm_up(model, [batch])
    before = resident(on_gpu=GPU)
    seconds = min(gradient_seconds(model, [batch]) for _ in range(3))
    return StepCost(tokens=len(TreePacker(batch.samples)), seconds=seconds, peak_bytes=peak(on_gpu=GPU) - before)


def median_seconds(ways):
    """Time each named (model, batches) in rounds in which they take turns, and return the medians by name."""
    for model, batches in ways.values():
        warm_up(model, batches)
    seconds = {name: [] for name in ways}
    for _ in range(9 if GPU else 3):
        for name, (model, batches) in ways.items():
            seconds[name].append(gradient_seconds(model, batches))
    return {name: statistics.median(times) for name, times in seconds.items()}
