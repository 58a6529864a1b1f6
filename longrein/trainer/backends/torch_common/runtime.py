"""Starting a torch backend in one process: choosing its device, and joining the other ranks."""

import torch
import torch.distributed as dist

from longrein.runtime.accelerator import accelerator_of, claimed_device, use_fastest_fp32_products
from longrein.trainer.backends.base import BackendRuntime, RankContext
from longrein.trainer.backends.compat import set_collective_timeout
from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError


class TorchRuntime(BackendRuntime):
    """A rank of torch.distributed, with one GPU or else the CPU."""

    def __init__(self, config: BackendConfig, context: RankContext) -> None:
        device = _claim_device(context.gpu, config.ranks)
        use_fastest_fp32_products(device)
        accelerator = accelerator_of(device)
        transports = f"cpu:gloo,{device.type}:{accelerator.collectives}" if accelerator else "gloo"
        set_collective_timeout(config.collective_timeout)
        dist.init_process_group(transports, context.rendezvous, rank=context.rank, world_size=config.ranks)
        self.config = config
        self.dims = ParallelDims(config.layout, device)
        self.collectives = TorchCollectives()
        self.data_parallel = TorchCollectives(self.dims.data.get_group())


def _claim_device(gpu: int, ranks: int) -> torch.device:
    device = claimed_device()
    if device.type == "cpu":
        return device
    gpu_count = torch.accelerator.device_count()
    if gpu >= gpu_count:
        raise LongreinError(f"trainer.ranks is {ranks}, but the trainer sees {gpu_count} GPUs. Each rank needs one.")
    torch.accelerator.set_device_index(gpu)
    return torch.device(device.type, gpu)
