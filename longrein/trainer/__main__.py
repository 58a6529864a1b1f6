"""The process of one rank of a training run, which `rank_process` starts."""

from longrein.trainer.protocol import TrainJob, TrainRequest
from longrein.trainer.rank_server import serve_rank
from longrein.trainer.rpc import StartRequest
from longrein.trainer.worker import start_train_worker

if __name__ == "__main__":
    serve_rank(start_train_worker, start_type=StartRequest[TrainJob], request_type=TrainRequest)
