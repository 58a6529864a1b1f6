"""The trainer's ranks, and which of them work together."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from longrein.runtime.accelerator import compute_dtype
from longrein.trainer.config import BackendConfig
from longrein.trainer.layouts import ParallelLayout


class ParallelDims:
    """This rank's device, and the groups of ranks that it belongs to. Every rank makes one at the same time."""

    def __init__(self, layout: ParallelLayout, device: torch.device) -> None:
        self.device = device
        data_parallel = layout.ranks // layout.model_parallel
        work = init_device_mesh(
            device.type,
            (layout.pipeline_parallel, data_parallel, layout.context_parallel, layout.tensor_parallel),
            mesh_dim_names=("pipeline", "data", "context", "tensor"),
        )
        stage_ranks = layout.ranks // layout.pipeline_parallel
        weights = init_device_mesh(
            device.type,
            (layout.pipeline_parallel, stage_ranks // layout.tensor_parallel, layout.tensor_parallel),
            mesh_dim_names=("pipeline", "shards", "tensor"),
        )
        self.pipeline = work["pipeline"]
        """The ranks that take the same nodes through different layers, in the order of their stages."""
        self.data = work["data"]
        """The ranks that take different trees."""
        self.context = work["context"]
        """The ranks that take parts of one tree."""
        self.tensor = weights["tensor"]
        """The ranks that take parts of each layer."""
        self.shards = weights["shards"]
        """The ranks of a stage that FSDP divides each weight among, and whose gradients it adds."""

        self.expert = self.tensor
        """The ranks that divide a layer's experts. Without expert parallelism, those that split the layer do."""
        self.expert_shards = self.shards
        """The ranks that have the same experts, and that FSDP divides those among."""
        if layout.expert_parallel > 1:
            sizes = (layout.pipeline_parallel, stage_ranks // layout.expert_parallel, layout.expert_parallel)
            expert_weights = init_device_mesh(
                device.type, sizes, mesh_dim_names=("pipeline", "expert_shards", "expert")
            )
            self.expert = expert_weights["expert"]
            self.expert_shards = expert_weights["expert_shards"]

        self.stage_group, _ = dist.new_subgroups(stage_ranks, backend="gloo")
        """The ranks of this pipeline stage, for values on the host. With no pipeline, they are all the ranks."""
        self.checkpoint_group, _ = dist.new_subgroups(stage_ranks, backend="gloo")
        """The same ranks, for `checkpoint_thread` alone: its collectives must not interleave with those of training."""
        self.publishing_group = dist.new_group(backend="gloo")
        """All ranks, for the thread that publishes weights."""
        set_device = torch.get_device_module(device).set_device
        self.checkpoint_thread = ThreadPoolExecutor(1, initializer=set_device, initargs=(device,))
        """The thread that writes checkpoints, one after another."""

    def micro_batch_tokens(self, config: BackendConfig) -> int:
        """Return the most tokens in one forward pass on this rank's device."""
        return config.tokens_per_pass(on_gpu=self.device.type != "cpu")

    def compute_dtype(self, config: BackendConfig) -> torch.dtype:
        """Return the dtype of the arithmetic on this rank's device."""
        return compute_dtype(config.precision, self.device)
