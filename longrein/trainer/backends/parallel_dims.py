"""The trainer's ranks, and which of them work together."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError


def join(rendezvous: str, rank: int, ranks: int, gpu: int) -> torch.device:
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        if gpu >= gpus:
            raise LongreinError(f"trainer.ranks is {ranks}, but the trainer sees {gpus} GPUs. Each rank needs one.")
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
    dist.init_process_group(backend, rendezvous, rank=rank, world_size=ranks)
    return device


class ParallelDims:
    """`data` ranks take different trees, `context` ranks parts of one tree, and `tensor` ranks parts of each layer."""

    def __init__(self, config: BackendConfig, device: torch.device) -> None:
        self.device = device
        context, tensor = config.context_parallel, config.tensor_parallel
        data = config.ranks // (config.pipeline_parallel * context * tensor)
        work = init_device_mesh(device.type, (config.pipeline_parallel, data, context, tensor), mesh_dim_names=_WORK)
        weights = init_device_mesh(device.type, (config.ranks // tensor, tensor), mesh_dim_names=("shards", "tensor"))
        self.data, self.context, self.tensor = work["data"], work["context"], weights["tensor"]
        self.shards = weights["shards"]
        """The ranks that FSDP divides each weight among, and whose gradients it adds."""
        # Checkpoints are written by a thread, whose collectives must not interleave with training's.
        self.writers = dist.new_group(backend="gloo")
        self.writing = ThreadPoolExecutor(1, initializer=torch.get_device_module(device).set_device, initargs=(device,))

    def dtype(self, config: BackendConfig) -> torch.dtype:
        # bf16 arithmetic is many times slower on a CPU, so there the rounded values are held in fp32.
        precision = config.precision or ("bf16" if self.device.type == "cuda" else "fp32")
        return torch.bfloat16 if precision == "bf16" else torch.float32


_WORK = ("pipeline", "data", "context", "tensor")
