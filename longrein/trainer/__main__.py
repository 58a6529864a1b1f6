"""One rank of the trainer, as `start_trainer` starts it."""

import gc
import socket
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from longrein.core.errors import LongreinError
from longrein.core.run_folder import RunFolder
from longrein.core.versions import Version
from longrein.trainer.backends.fsdp import FsdpPolicy
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import Answer, Save, Start, Step
from longrein.trainer.step import read_samples, train_step
from longrein.trajectories.reader import Trajectories
from longrein.weights.publisher import Publisher
from longrein.weights.store import WeightStore


class Rank:
    def __init__(self, start: Start) -> None:
        self._config = config = TrainerConfig.model_validate_json(start.config)
        self._run = RunFolder(Path(start.run_dir))
        self._store = WeightStore(self._run.weights)
        self._policy = FsdpPolicy(Path(start.model), config, _join_world(start, config.ranks))
        if start.checkpoint is not None:
            self._policy.load(Path(start.checkpoint))
        self._publisher = Publisher(self._store, self._run.scratch, config.snapshot_every)
        self.version = self._on_first_rank(self._publisher.start, start.version)

    def step(self, request: Step) -> Answer:
        started = time.monotonic()
        with Trajectories.in_folder(self._run.trajectories) as stored:
            samples = read_samples(stored, request.groups, self._config)
        metrics = train_step(self._policy, samples, self._config, self._staleness_of)
        trained = time.monotonic()
        self.version = self._on_first_rank(self._publisher.publish)
        times = {"time/train": trained - started, "time/publish": time.monotonic() - trained}
        return Answer(self.version, metrics | times)

    def save(self, request: Save) -> Answer:
        self._policy.save(Path(request.folder))
        return Answer(self.version)

    def _staleness_of(self, number: int) -> int:
        return self.version.step - self._store.version(number).step

    def _on_first_rank(self, publish: Any, *arguments: Any) -> Version:
        """Every rank takes part in gathering the weights, and the first one writes them."""
        tensors = self._policy.export_weights()
        shared: list[Any] = [publish(tensors, *arguments) if dist.get_rank() == 0 else None]
        deque(tensors, maxlen=0)
        dist.broadcast_object_list(shared)
        version: Version = shared[0]
        return version


def _join_world(start: Start, ranks: int) -> torch.device:
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        if ranks > gpus:
            raise LongreinError(f"trainer.ranks is {ranks}, but the trainer sees {gpus} GPUs. Each rank needs one.")
        device = torch.device("cuda", start.rank)
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
    dist.init_process_group(backend, f"file://{start.rendezvous}", rank=start.rank, world_size=ranks)
    return device


def main(descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)

    def answer(message: Answer) -> None:
        channel.sendall(msgspec.json.encode(message) + b"\n")

    lines = channel.makefile("rb")
    try:
        rank = Rank(msgspec.json.decode(lines.readline(), type=Start))
        gc.freeze()  # Or every full collection walks all of torch and transformers.
        answer(Answer(rank.version))
        for line in lines:
            request = msgspec.json.decode(line, type=Step | Save)
            answer(rank.step(request) if isinstance(request, Step) else rank.save(request))
    except LongreinError as error:
        answer(Answer(error=str(error)))
        lines.read()  # The controller reports it, and then ends every rank.


if __name__ == "__main__":
    main(int(sys.argv[1]))
