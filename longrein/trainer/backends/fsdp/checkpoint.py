"""FSDP's state as safetensors files, which hold no code, in which each slice names its place in the whole.

Each rank runs torch's checkpointing alone, because together they would exchange their plans as pickles.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict_loader import load as load_state
from torch.distributed.checkpoint.state_dict_saver import save as save_state
from torch.distributed.tensor import DTensor

from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.types.errors import LongreinError

_FILE_ELEMENTS = 2**25
"""A checkpoint's file is built in memory, so it ends once a rank has put this many weights in it."""

warnings.filterwarnings("ignore", "torch.distributed is disabled.* in a single process")


def save(state: dict[str, Tensor], folder: Path, dims: ParallelDims) -> None:
    """Write this rank's slices. Every rank calls this, on its checkpoint thread."""
    collectives = TorchCollectives(dims.checkpoint_group)
    file_numbers = {}
    elements = 0
    for name, tensor in state.items():
        file_numbers[name] = 1 + elements // (_FILE_ELEMENTS * collectives.size)
        elements += tensor.numel()
    local_state = {name: tensor for name, tensor in state.items() if not _is_duplicate(tensor, dims)}
    writer = _RankWriter(str(folder), file_numbers, save_distributed=True)
    cause = _first_failure(lambda: save_state(local_state, storage_writer=writer, no_dist=True), collectives)
    if cause:
        raise LongreinError(f"Cannot write the checkpoint {folder}: {cause}")


def load(state: dict[str, Tensor], folder: Path, dims: ParallelDims) -> None:
    """Fill this rank's slices in place, from the files of any layout. Every rank calls this."""
    reader = HuggingFaceStorageReader(str(folder))
    collectives = TorchCollectives(dims.stage_group)
    cause = _first_failure(lambda: load_state(state, storage_reader=reader, no_dist=True), collectives)
    if cause:
        raise _unreadable(folder, cause)


def files_with(state: dict[str, Tensor], folder: Path) -> list[Path]:
    """List the files from which `load` would fill this rank's slices. Only their headers are read."""
    reader = HuggingFaceStorageReader(str(folder))
    try:
        metadata = reader.read_metadata()
        plan = create_default_local_load_plan(state, metadata)
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise _unreadable(folder, str(error)) from error
    return sorted({Path(metadata.storage_data[item.storage_index].relative_path) for item in plan.items})


def _unreadable(folder: Path, cause: str) -> LongreinError:
    return LongreinError(f"Cannot read the checkpoint {folder}: {cause}. Move it away to resume from the one before.")


class _RankWriter(HuggingFaceStorageWriter):
    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Name the files by the rank. Alone, every rank would name them as the first does."""
        [plan] = super().prepare_global_plan(plans)
        return [replace(plan, storage_data=plan.storage_data | {"shard_index": 1 + dist.get_rank()})]


def _is_duplicate(tensor: Tensor, dims: ParallelDims) -> bool:
    """Return whether an earlier rank holds the same slice."""
    if not isinstance(tensor, DTensor):
        return dist.get_rank(dims.stage_group) > 0
    placements = dict(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True))
    if "expert" in placements:
        return False
    is_unsplit = "tensor" not in placements or placements["tensor"].is_replicate()
    return is_unsplit and dims.tensor.get_local_rank() > 0


def _first_failure(work: Callable[[], Any], collectives: TorchCollectives) -> str:
    """Do the work, and return the cause of the first failure on any rank, so that all go on or all stop."""
    cause = ""
    try:
        work()
    except CheckpointException as error:
        raised = error.failures[min(error.failures)][0]
        cause = (str(raised).strip() or repr(raised)).splitlines()[0]
    return next(filter(None, collectives.gather_everywhere(cause, str)), "")
