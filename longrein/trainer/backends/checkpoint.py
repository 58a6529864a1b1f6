"""FSDP's state as safetensors files, which hold no code, in which each slice names its place in the whole.

Each rank runs torch's checkpointing alone, because together they would exchange their plans as pickles.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict_loader import load as load_state
from torch.distributed.checkpoint.state_dict_saver import save as save_state
from torch.distributed.tensor import DTensor

from longrein.trainer.backends.collectives import TorchCollectives
from longrein.trainer.backends.parallel_dims import ParallelDims
from longrein.types.errors import LongreinError

_FILE_ELEMENTS = 2**25
"""A checkpoint's file is built in memory, so it ends once a rank has put this many weights in it."""

warnings.filterwarnings("ignore", "torch.distributed is disabled.* in a single process")


def save(state: dict[str, Tensor], folder: Path, world: ParallelDims) -> None:
    ranks, files, elements = TorchCollectives(world.writers), {}, 0
    for name, tensor in state.items():
        files[name] = 1 + elements // (_FILE_ELEMENTS * ranks.size)
        elements += tensor.numel()
    own = {name: tensor for name, tensor in state.items() if not _is_copy(tensor, world)}
    writer = _Writer(str(folder), files, save_distributed=True)
    if cause := _failure(lambda: save_state(own, storage_writer=writer, no_dist=True), ranks):
        raise LongreinError(f"Cannot write the checkpoint {folder}: {cause}")


def load(state: dict[str, Tensor], folder: Path) -> None:
    reader = HuggingFaceStorageReader(str(folder))
    if cause := _failure(lambda: load_state(state, storage_reader=reader, no_dist=True), TorchCollectives()):
        raise LongreinError(
            f"Cannot read the checkpoint {folder}: {cause}. Move it away to resume from the one before."
        )


class _Writer(HuggingFaceStorageWriter):
    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Alone, every rank would name its files as the first does."""
        [plan] = super().prepare_global_plan(plans)
        return [replace(plan, storage_data=plan.storage_data | {"shard_index": 1 + dist.get_rank()})]


def _is_copy(tensor: Tensor, world: ParallelDims) -> bool:
    """Whether an earlier rank holds the same slice."""
    if not isinstance(tensor, DTensor):
        return dist.get_rank() > 0
    placements = dict(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True))
    whole = "tensor" not in placements or placements["tensor"].is_replicate()
    return whole and world.tensor.get_local_rank() > 0


def _failure(work: Callable[[], Any], ranks: TorchCollectives) -> str:
    """The first of any rank's, so that all go on or all stop."""
    cause = ""
    try:
        work()
    except CheckpointException as error:
        raised = error.failures[min(error.failures)][0]
        cause = (str(raised).strip() or repr(raised)).splitlines()[0]
    return next(filter(None, ranks.gather_everywhere(cause, str)), "")
