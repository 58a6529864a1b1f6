"""A few RL steps on a real trainer and a real engine, with each update timed. `benchmarks.weights` runs this.

It is a script, so that it can also run on the earlier Longrein that is the baseline. It takes its settings as JSON, and
prints a list of figures for each step.
"""

import asyncio
import json
import os
import statistics
import sys
import time
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy
import zstandard
from msgspec.structs import replace
from pydantic import TypeAdapter

from longrein.engines.config import Engine
from longrein.engines.generation import GenerateRequest
from longrein.engines.weight_sync.base import ReceiverContext
from longrein.models.files import ModelFiles
from longrein.models.tokenizer import read_tokenizer
from longrein.orchestrator.engines import engine_pool, local_engines
from longrein.runtime.processes import torch_environment
from longrein.trainer.client import start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import TrainJob
from longrein.types.inputs import ModelInput
from longrein.types.turns import Sampling
from longrein.weights.store import WeightStore

try:
    from longrein.orchestrator.trainer_link import RunningTrainerLink
except ImportError:  # In the baseline, engines get every version from the store.
    RunningTrainerLink = None

PROMPTS = ["The weather today is", "My favourite book is", "To make a pot of tea,", "The old bridge was"]
GROUP_SIZE = 4
REPLY_TOKENS = 12
BYTES_PER_CHANGE = 10
"""What a changed bf16 element takes in a delta before it is compressed."""


class Run:
    def __init__(self, settings):
        self.settings = settings
        self.files = ModelFiles(Path(settings["model"]))
        self.config = TrainerConfig.model_validate(settings["trainer"])
        objective = f"{Path(__file__).with_name('reinforce.py')}:Reinforce"
        self.job = TrainJob(run_dir=settings["folder"], model=settings["model"], objective=objective)
        if RunningTrainerLink:
            self.job = replace(self.job, sender_host="127.0.0.1")
        self.job.folder.logs.mkdir(parents=True)
        self.store = WeightStore.of(self.job.folder)
        self.tokenizer = read_tokenizer(self.files)

    def trainer(self):
        return start_trainer(self.config, self.job, torch_environment(2))

    @asynccontextmanager
    async def engine(self):
        """Yield the pool of one engine, and its receiver."""
        config = TypeAdapter(Engine).validate_python(self.settings["engine"])
        if RunningTrainerLink:
            config = self.config.weight_sync.for_engine(config)
        receiver = self.config.weight_sync.receiver(ReceiverContext(store=self.store, engine=config))
        place = partial(local_engines, config, self.files, self.job.folder, seed=0, env=torch_environment(2))
        try:
            async with engine_pool(config, place, receiver) as pool:
                yield pool, receiver
        finally:
            await receiver.close()

    async def group(self, client, step):
        """Sample replies to one prompt. A reply's reward is its length in characters."""
        prompt = self.tokenizer.encode(PROMPTS[step % len(PROMPTS)]).ids
        replies = await asyncio.gather(*(sample(client, prompt, REPLY_TOKENS) for _ in range(GROUP_SIZE)))
        rewards = [len(self.tokenizer.decode(reply.ids)) for reply in replies]
        mean = statistics.mean(rewards)
        return [(prompt, reply.ids, float(reward - mean)) for reply, reward in zip(replies, rewards, strict=True)]

    def changed_share(self, number):
        parts = safetensors.numpy.load_file(self.store.delta(number)).values()
        changed = sum(zstandard.frame_content_size(part.tobytes()) for part in parts) / BYTES_PER_CHANGE
        return changed / (self.store.snapshot(0).stat().st_size / 2)


async def sample(client, prompt, tokens):
    request = GenerateRequest(prompt=ModelInput(ids=np.array(prompt, "<i4")), sampling=Sampling(max_tokens=tokens))
    return await client.generate(request)


def bytes_written():
    """Count what this process and all that it has started have written to disks, through maps too."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.io_counters().write_bytes
    return total


def cpu_seconds():
    """Return the CPU time of each process that this one has started."""
    return np.array([sum(child.cpu_times()[:2]) for child in psutil.Process().children()])


async def time_updates(run):
    """Train on the engine's samples, and time each update with nothing else running."""
    steps = []
    async with run.engine() as (pool, receiver), run.trainer() as trainer:
        link = [RunningTrainerLink(trainer, nullcontext)] if RunningTrainerLink else []
        await pool.update_to(trainer.version, trainer.snapshot, *link)
        await pool.wait_for(trainer.version)
        client = pool._joined[0].client
        for step in range(1, run.settings["steps"] + 1):
            group = await run.group(client, step)
            await trainer.step(step, group)
            await asyncio.to_thread(os.sync)  # A page that is dirty already would not be counted again.
            written_before = bytes_written()
            started = time.perf_counter()
            version = await trainer.publish(step)
            published = time.perf_counter() - started
            await pool.update_to(version, trainer.snapshot, *link)
            await pool.wait_for(version)
            token = await sample(client, [1, 2, 3, 4], 1)
            whole_way = time.perf_counter() - started
            assert token.versions == [version.number]
            metrics = receiver.take_metrics(version)
            figures = {
                "group": group,
                "published": published,
                "whole_way": whole_way,
                "pause": metrics["weights/pause_seconds"],
                "written": (bytes_written() - written_before) / run.store.delta(version.number).stat().st_size,
                "changed": run.changed_share(version.number),
            }
            steps.append(figures)
        checksums = await client.call("POST", "/weights_checker", {"action": "raw_checksum"})

        last = run.job.folder.scratch / "last"
        run.files.copy_without_weights(last)
        run.store.materialize(version.number, last / "model.safetensors")
        reloads = []
        for _ in range(3):
            started = time.perf_counter()
            await client.reload(last, version.number, keep_kv=False)
            reloads.append(time.perf_counter() - started)
        reloaded = await client.call("POST", "/weights_checker", {"action": "raw_checksum"})
        assert checksums["ranks"][0]["checksums"] == reloaded["ranks"][0]["checksums"]
    return [figures | {"reload": statistics.median(reloads)} for figures in steps]


async def time_trainer(run):
    """Train on recorded groups with no engine. Odd steps are published alone, and even ones beside the next step."""
    steps = []
    async with run.trainer() as trainer:
        groups = run.settings["groups"]
        await trainer.step(1, groups[0])
        for step, next_group in enumerate(groups[1:], 1):
            cpu_before = cpu_seconds()
            started = time.perf_counter()
            publication = trainer.publish(step)
            if step % 2:
                await publication
                encoding = time.perf_counter() - started
                steps.append({"encoding": encoding, "encoding_cpu": max(cpu_seconds() - cpu_before)})
                await trainer.step(step + 1, next_group)
            else:
                report = await trainer.step(step + 1, next_group)
                # This is all the time until the next step has ended in which the trainer was not computing that step.
                steps.append({"held": time.perf_counter() - started - report.metrics["time/train"]})
                await publication
    return steps


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    timing = time_updates if "engine" in settings else time_trainer
    print(json.dumps(asyncio.run(timing(Run(settings)))))
