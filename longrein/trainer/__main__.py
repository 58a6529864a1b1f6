"""One rank of the trainer, as `start_trainer` starts it."""

import functools
import gc
import os
import socket
import sys
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path

import msgspec

from longrein.runtime.stopping import leave_stopping_to_the_parent
from longrein.trainer.backends.parallel_dims import ParallelDims, join
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import Evaluate, Publish, Request, Save, Snapshot, Start, Step, WorkerReply
from longrein.trainer.worker import TrainWorker
from longrein.types.errors import known_cause


def main(descriptor: int) -> None:
    leave_stopping_to_the_parent()
    channel, sending = socket.socket(fileno=descriptor), threading.Lock()
    channel.set_inheritable(False)  # Its closing tells the controller that this rank is gone.

    def send(answer: WorkerReply) -> None:
        with sending:
            channel.sendall(msgspec.json.encode(answer) + b"\n")

    def saved(number: int, writing: Future[None]) -> None:
        if (error := writing.exception()) and not known_cause(error):  # Such as another rank's death.
            traceback.print_exception(error)
            os._exit(1)
        send(WorkerReply(number, error=str(known_cause(error)) if error else None))

    lines, number = channel.makefile("rb"), 0
    start = msgspec.json.decode(lines.readline(), type=Start)
    try:
        config = TrainerConfig.model_validate_json(start.config)
        device = join(start.rendezvous, start.rank, config.ranks, start.gpu)
        if start.job.colocated and device.type == "cuda":
            config = config.model_copy(update={"cpu_offload": True})
        rank = TrainWorker(start.job, config, ParallelDims(config, device))
        gc.freeze()  # Or every full collection walks all of torch and transformers.
        send(WorkerReply(number, rank.version, warnings=rank.warnings))
        for number, line in enumerate(lines, 1):
            rank.warnings.clear()
            match msgspec.json.decode(line, type=Request):
                case Step() as request:
                    send(WorkerReply(number, metrics=rank.step(request), warnings=rank.warnings))
                case Evaluate() as request:
                    send(WorkerReply(number, metrics=rank.evaluate(request)))
                case Publish(step):
                    rank.publish(step)
                    send(WorkerReply(number, rank.version))
                case Snapshot():
                    rank.snapshot()
                    send(WorkerReply(number, rank.version))
                case Save(folder):
                    rank.save(Path(folder)).add_done_callback(functools.partial(saved, number))
    except Exception as error:
        if (cause := known_cause(error)) is None:
            raise
        whose = f"policies.{start.job.run.policy}: " if start.job.run.policy else ""
        send(WorkerReply(number, error=f"{whose}{cause}"))
        lines.read()  # The controller reports it, and then ends every rank.


if __name__ == "__main__":
    main(int(sys.argv[1]))
