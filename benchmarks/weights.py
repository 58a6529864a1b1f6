"""The time from an optimizer step to an engine's first token on the new weights, by delta and by whole checkpoint.

The model has 135M parameters. On a GPU, which may have no network, it is a random one of 1.2B.
"""

import asyncio
import random
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks.support.memory import peak, resident
from benchmarks.support.models import GPU
from benchmarks.support.report import Report
from benchmarks.support.rollouts import model_to_time, start_backend
from longrein.engines.config import BuiltinEngine
from longrein.engines.generation import GenerateRequest
from longrein.models.files import ModelFiles
from longrein.models.tokenizer import read_tokenizer
from longrein.orchestrator.engines import local_engines
from longrein.runtime.files import atomically
from longrein.runtime.run_folder import RunFolder
from longrein.testing.single_rank import single_rank_publisher
from longrein.trainer.batch import Batch, Cotangents, Sample
from longrein.trainer.config import BackendConfig
from longrein.types.inputs import ModelInput
from longrein.types.turns import Sampling
from longrein.weights.store import WeightStore
from tests.support.commands import REPOSITORY, read_lines
from tests.support.engines import assert_engine_holds

LEARNING_RATE = 3e-5
"""The quickstart's rate, so that about as many elements change as in its steps."""
ROUNDS = 10


@dataclass(frozen=True, kw_only=True)
class Round:
    """What one update took by each way. Times are in seconds, from the end of the optimizer step."""

    encoded: float
    first_token_by_delta: float
    saved: float
    first_token_by_checkpoint: float
    encoding_bytes: int
    delta_share: float


class Training:
    """Small policy-gradient steps on the example chats, with one reply of each two rewarded."""

    def __init__(self, files):
        self.model = start_backend(BackendConfig()).load_model(files.folder)
        tokenizer = read_tokenizer(files)
        chats = read_lines(REPOSITORY / "examples/offline/chats.jsonl")
        self._texts = [tokenizer.encode(f"{chat['prompt']}\n{chat['completion']}").ids for chat in chats]
        self._rng = random.Random(0)

    def step(self):
        texts = self._rng.sample(self._texts, 2)
        samples = [
            Sample(ids=np.array(ids[:-1], "<i4"), positions=np.arange(len(ids) - 9, len(ids) - 1), target_index=index)
            for ids, index in zip(texts, np.arange(16).reshape(2, 8), strict=True)
        ]
        tokens = np.array(texts[0][-8:] + texts[1][-8:])
        batch = Batch(samples=samples, tokens=tokens, temperatures=np.ones(16, np.float32))
        slopes = np.repeat(np.float32([-0.5, 0.5]), 8) / 8
        self.model.forward_backward(batch, lambda index, *_: Cotangents(scores=slopes[index]))
        self.model.optim_step(LEARNING_RATE)

    def state(self):
        return {
            tensor.name: torch.from_numpy(tensor.bits).view(torch.bfloat16).view(tensor.shape)
            for tensor in self.model.export_weights()
        }

    def save(self, path):
        """Write the same weights as a whole checkpoint, which is as safely on the disk as a delta is."""
        with atomically(path) as draft:
            safetensors.torch.save_file(self.state(), draft)


@asynccontextmanager
async def running_sidecar(files, scratch):
    folder = RunFolder(scratch).policy()
    async with local_engines(BuiltinEngine(), files, folder, "key", 0, {}) as [launch], launch() as [sidecar]:
        yield sidecar


async def sample_one_token(engine, version):
    request = GenerateRequest(prompt=ModelInput(ids=np.arange(8, dtype="<i4")), sampling=Sampling(max_tokens=1))
    generation = await engine.generate(request)
    assert generation.versions == [version]


async def measure(files, scratch):
    """Return the rounds, and the bytes of the largest tensor."""
    training = Training(files)
    store = WeightStore(scratch / "weights")
    publisher = single_rank_publisher(store, scratch, ROUNDS + 1, training.model.export_weights)
    checkpoint = scratch / "checkpoint"
    files.copy_without_weights(checkpoint)
    rounds = []
    async with running_sidecar(files, scratch) as sidecar:
        engine = await sidecar.engine()
        await sidecar.stage(publisher.start(0), store.snapshot(0))
        for version in range(1, ROUNDS + 1):
            training.step()

            started = time.perf_counter()
            training.save(checkpoint / "model.safetensors")
            saved = time.perf_counter() - started
            await engine.reload(checkpoint, version, keep_kv=False)
            await sample_one_token(engine, version)
            by_checkpoint = time.perf_counter() - started
            await engine.reload(files.folder, 0, keep_kv=False)  # The delta must bring the new weights by itself.

            memory_before = resident(on_gpu=False)
            started = time.perf_counter()
            publisher.publish(version)
            encoded = time.perf_counter() - started
            encoding_bytes = peak(on_gpu=False) - memory_before
            await sidecar.stage(publisher.version, store.delta(version))
            await sidecar.load(publisher.version)
            await sample_one_token(engine, version)
            by_delta = time.perf_counter() - started

            rounds.append(
                Round(
                    encoded=encoded,
                    first_token_by_delta=by_delta,
                    saved=saved,
                    first_token_by_checkpoint=by_checkpoint,
                    encoding_bytes=encoding_bytes,
                    delta_share=store.delta(version).stat().st_size / store.snapshot(0).stat().st_size,
                )
            )
        checksums = await engine.call("POST", "/weights_checker", {"action": "raw_checksum"})
    state = training.state()
    assert_engine_holds(checksums, state, torch.bfloat16 if GPU else torch.float32)
    return rounds, max(tensor.nbytes for tensor in state.values())


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        rounds, largest_tensor = asyncio.run(measure(ModelFiles(model_to_time(scratch)), Path(scratch)))

    def median(name):
        return statistics.median(getattr(measured, name) for measured in rounds)

    by_delta = median("first_token_by_delta")
    by_checkpoint = median("first_token_by_checkpoint")
    report.note(f"After {ROUNDS} chained deltas, the engine's SHA-256 of every tensor is the trainer's.")
    report.note(f"The median delta is {median('delta_share'):.2%} of the model.")
    report.note(f"By a delta: {median('encoded'):.2f} s to encode, {by_delta:.2f} in all.")
    report.note(f"By a whole checkpoint: {median('saved'):.2f} s to save, {by_checkpoint:.2f} in all.")
    report.at_most("time to encode over time to save the whole checkpoint", median("encoded") / median("saved"), 2)
    report.at_most("step to first token, by delta over by whole checkpoint", by_delta / by_checkpoint, 1)
    extra_bytes = max(measured.encoding_bytes for measured in rounds)
    report.at_most("extra memory to encode, in sizes of the largest tensor", extra_bytes / largest_tensor, 1)
    report.finish()


if __name__ == "__main__":
    main()
