"""How much memory one of four FSDP ranks needs to load, and how much it reads, beside a rank that is alone."""

import asyncio
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import msgspec
import torch.distributed as dist

from benchmarks.support.memory import peak, resident
from benchmarks.support.models import random_llama
from benchmarks.support.report import Report
from longrein.runtime.run_folder import RunFolder
from longrein.trainer import rpc
from longrein.trainer.backends.base import RankContext
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import SaveRequest, StepRequest, TrainJob
from longrein.trainer.worker import TrainWorker
from longrein.trajectories.writer import TrajectoryWriter
from tests.support.stored_steps import random_routes, tiny_mixture, write_group

RANKS = 4
TARGET = 0.4
SHAPE_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SHAPE_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3}
ROUTING = {"layers": 4, "experts": 32, "chosen": 8}
STEPS = ("plain", "routed")


async def write_step(run, routes):
    """Store eight groups of eight episodes, which have two to six turns."""
    rng = random.Random(0)
    groups = []
    with TrajectoryWriter(RunFolder(run).trajectories / "main.sqlite") as writer:
        for number in range(8):
            rewards = [rng.random() for _ in range(8)]
            counts = [rng.randint(2, 6) for _ in range(8)]
            groups.append(
                await write_group(writer, str(number), rewards, turn_counts=counts, turn_tokens=300, routes=routes)
            )
    return groups


def bytes_read():
    """Count what this process has read from files. Sockets are not in it."""
    return int(Path("/proc/self/io").read_text().split()[1])


def start_worker(runtime, run, model, table):
    job = TrainJob(run_dir=str(run), model=str(model))
    job.folder.scratch.mkdir(parents=True, exist_ok=True)
    config = TrainerConfig.model_validate({"ranks": runtime.config.ranks} | table)
    return TrainWorker(job, config, runtime, runtime.collectives.rank)


def measure_step(worker, groups):
    """Return the bytes that a step reads from files, and those that the rank is sent of others' episodes."""
    received = 0
    receive, broadcast = dist.recv, dist.broadcast

    def counted_receive(tensor, **options):
        nonlocal received
        received += tensor.nbytes
        return receive(tensor, **options)

    def counted_broadcast(tensor, group, group_src):
        nonlocal received
        received += tensor.nbytes if dist.get_rank(group) != group_src else 0
        return broadcast(tensor, group=group, group_src=group_src)

    before = bytes_read()
    with patch.object(dist, "recv", counted_receive), patch.object(dist, "broadcast", counted_broadcast):
        worker.handle(StepRequest(step=1, data=msgspec.Raw(rpc.encode(groups))))
    return bytes_read() - before, received


def run_rank(scratch, ranks, rank, groups):
    config = TrainerConfig(ranks=ranks)
    runtime = config.backend.build(config, RankContext(rank=rank, rendezvous=f"file://{scratch}/{ranks}/rendezvous"))
    runs = scratch / str(ranks)
    figures = {}
    for kind in STEPS:
        worker = start_worker(runtime, runs / kind, scratch / "mixture", {"experts": {"replay": kind == "routed"}})
        measure_step(worker, [groups[0][:2]])  # The first step imports modules, which are files too.
        figures[f"{kind} read"], figures[f"{kind} received"] = measure_step(worker, groups)

    figures["idle"] = before = resident(on_gpu=False)
    frozen = runtime.load_model(scratch / "135m", frozen=True)
    figures["weights"] = peak(on_gpu=False) - before

    before = resident(on_gpu=False)
    worker = start_worker(runtime, runs / "135m", scratch / "135m", {})
    figures["start"] = peak(on_gpu=False) - before
    del frozen  # It was kept so far, or the start would have used its memory again without showing it.

    worker.handle(SaveRequest(folder=runs / "checkpoint")).result()
    files = worker._objective.policy.files_to_load(runs / "checkpoint/policy")
    figures["checkpoint"] = sum(path.stat().st_size for path in files)
    return figures


def measure(scratch, ranks, groups):
    """Return each figure of the rank that has the highest."""
    for kind in STEPS:
        (scratch / str(ranks) / kind).mkdir(parents=True)
        RunFolder(scratch / str(ranks) / kind).trajectories.symlink_to(RunFolder(scratch / kind).trajectories)
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as processes:
        running = [processes.submit(run_rank, scratch, ranks, rank, groups) for rank in range(ranks)]
        figures = [rank.result() for rank in running]
    return {name: max(of_rank[name] for of_rank in figures) for name in figures[0]}


def main():
    report = Report(__doc__)
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        random_llama(scratch / "135m", SHAPE_135M)
        tiny_mixture(scratch / "mixture", **ROUTING)
        groups = asyncio.run(write_step(scratch / "plain", None))
        asyncio.run(write_step(scratch / "routed", random_routes(10_000, **ROUTING)))
        alone, among = (measure(scratch, ranks, groups) for ranks in (1, RANKS))

    for name in alone:
        report.note(f"{name}: {alone[name] / 1e6:.2f} MB alone, and at most {among[name] / 1e6:.2f} MB among {RANKS}.")
    for name, title in (
        ("weights", "peak memory to load the weights"),
        ("start", "peak memory to start, with the optimizer and version 0"),
        ("checkpoint", "bytes of the checkpoint's files that a rank needs"),
        ("plain read", "bytes of a step that a rank reads"),
        ("routed read", "bytes of a step with routes that a rank reads"),
    ):
        report.at_most(title, among[name] / alone[name], TARGET)
    report.finish()


if __name__ == "__main__":
    main()
