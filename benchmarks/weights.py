"""The size and cost of weight deltas, on real optimizer steps of the 135M model, through to a running engine.

On a GPU, which may have no network, the model is a random one of 1.2B parameters.
"""

import asyncio
import random
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks.support.memory import peak, resident
from benchmarks.support.models import GPU, SHAPE_1B, random_llama
from benchmarks.support.report import Report
from longrein.engines.config import BuiltinEngine
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import local_engines
from longrein.runtime.files import atomically
from longrein.runtime.run_folder import RunFolder
from longrein.testing.single_rank import single_rank_publisher
from longrein.tokenizer_alignment.chat_model import read_tokenizer
from longrein.trainer.backends.base import RankContext
from longrein.trainer.batch import Batch, Cotangents, Sample
from longrein.trainer.config import BackendConfig
from longrein.weights.store import WeightStore
from tests.support.commands import REPOSITORY, read_lines
from tests.support.engines import assert_engine_holds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = [1e-6] * 50 + [1e-5] * 50
ROUNDS = 10
"""Of the steps, how many are timed against the baselines."""


class Training:
    """Policy-gradient steps on the example chats, with one reply of each two rewarded."""

    def __init__(self, files, scratch):
        config, tokenizer = BackendConfig(), read_tokenizer(files)
        self.policy = config.backend.build(config, RankContext(rendezvous=f"file://{scratch}/meet")).load_model(
            files.folder
        )
        chats = read_lines(REPOSITORY / "examples/offline/chats.jsonl")
        self._texts = [tokenizer.encode(f"{chat['prompt']}\n{chat['completion']}").ids for chat in chats]
        self._rng = random.Random(0)

    def step(self, rate):
        texts = self._rng.sample(self._texts, 2)
        samples = [
            Sample(ids=np.array(ids[:-1], "<i4"), positions=np.arange(len(ids) - 9, len(ids) - 1), target_index=index)
            for ids, index in zip(texts, np.arange(16).reshape(2, 8), strict=True)
        ]
        tokens = np.array(texts[0][-8:] + texts[1][-8:])
        batch = Batch(samples=samples, tokens=tokens, temperatures=np.ones(16, np.float32))
        slopes = np.repeat(np.float32([-0.5, 0.5]), 8) / 8
        self.policy.forward_backward(batch, lambda index, *_: Cotangents(scores=slopes[index]))
        self.policy.optim_step(rate)

    def state(self):
        exported = self.policy.export_weights()
        return {each.name: torch.from_numpy(each.bits).view(torch.bfloat16).view(each.shape) for each in exported}

    def save(self, path):
        """The baseline: the same weights as a whole checkpoint, which is as safely on the disk as a delta is."""
        with atomically(path) as draft:
            safetensors.torch.save_file(self.state(), draft)


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


async def measure(files, scratch):
    training, store = Training(files, scratch), WeightStore(scratch / "weights")
    publisher = single_rank_publisher(store, scratch, len(RATES) + 1, training.policy.export_weights)
    files.copy_without_weights(whole := scratch / "whole")
    sizes, rounds = {rate: [] for rate in RATES}, []
    async with AsyncExitStack() as stack:
        [launch] = await stack.enter_async_context(
            local_engines(BuiltinEngine(), files, RunFolder(scratch).policy(), "key", 0, {})
        )
        [host] = await stack.enter_async_context(launch())
        engine = await host.engine()
        await host.stage(publisher.start(0), store.snapshot(0))
        for number, rate in enumerate(RATES, 1):
            training.step(rate)
            before = resident(on_gpu=False)
            encoding, memory = seconds(publisher.publish, number), peak(on_gpu=False) - before
            sizes[rate].append(store.delta(number).stat().st_size / store.snapshot(0).stat().st_size)
            await host.stage(publisher.version, store.delta(number))
            if number % (len(RATES) // ROUNDS) == 0:
                saving, started = seconds(training.save, whole / "model.safetensors"), time.perf_counter()
                await engine.reload(whole, number, keep_kv=False)
                reloading = time.perf_counter() - started
                await engine.reload(files.folder, 0, keep_kv=False)  # So that the checksums are of the patched copy.
                rounds.append((encoding, saving, await host.load(publisher.version), reloading, memory))
        reported = await engine.call("POST", "/weights_checker", {"action": "raw_checksum"})
    assert_engine_holds(reported, state := training.state(), torch.bfloat16 if GPU else torch.float32)
    return sizes, rounds, max(tensor.nbytes for tensor in state.values())


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        files = ModelFiles(random_llama(f"{scratch}/1B", SHAPE_1B)) if GPU else ModelFiles.find(MODEL, weights=True)
        sizes, rounds, largest = asyncio.run(measure(files, Path(scratch)))
    report.note(f"After {len(RATES)} chained deltas, the engine's SHA-256 of every tensor is the trainer's.")
    for (rate, shares), target in zip(sizes.items(), (0.3, 1.5), strict=True):
        report.note(f"At {rate:g}, deltas are from {min(shares):.2%} to {max(shares):.2%} of the model.")
        if not GPU:  # Random weights are smaller than trained ones, so more of them change.
            report.at_most(
                f"mean delta at a learning rate of {rate:g}, in % of bf16", 100 * statistics.mean(shares), target
            )
    encoding, saving, pause, reloading, _ = map(statistics.median, zip(*rounds, strict=True))
    report.note(
        f"Seconds: {encoding:.2f} to encode, {saving:.2f} to save, {pause:.3f} paused, {reloading:.3f} to reload."
    )
    report.at_most("time to encode over time to save the whole checkpoint", encoding / saving, 2)
    report.at_most("the pause over the engine's reload of a whole checkpoint", pause / reloading, 1)
    extra = max(r[-1] for r in rounds) / largest
    report.at_most("extra memory to encode, in sizes of the largest tensor, to two figures", round(extra, 1), 1)
    report.finish()


if __name__ == "__main__":
    main()
