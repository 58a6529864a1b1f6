"""The FSDP backend in one of the trainer's processes."""

from pathlib import Path

from typing_extensions import override

from longrein.trainer.backends.base import Head
from longrein.trainer.backends.fsdp.model import FsdpModel
from longrein.trainer.backends.fsdp.multi_lora import FsdpSharedBase
from longrein.trainer.backends.torch_common.runtime import TorchRuntime


class FsdpRuntime(TorchRuntime):
    """One rank of FSDP. A single process is a world of size one."""

    @override
    def load_model(self, folder: Path, *, head: Head = "tokens", frozen: bool = False) -> FsdpModel:
        return FsdpModel(folder, self.config, self.dims, head=head, frozen=frozen)

    @override
    def load_shared_base(self, folder: Path) -> FsdpSharedBase:
        return FsdpSharedBase(folder, self.config, self.dims)
