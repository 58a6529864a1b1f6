"""The FSDP backend in one of the trainer's processes."""

from pathlib import Path

from typing_extensions import override

from longrein.trainer.backends.base import Head, RankContext
from longrein.trainer.backends.fsdp.model import FsdpModel
from longrein.trainer.backends.fsdp.multi_lora import FsdpSharedBase
from longrein.trainer.backends.torch_common.runtime import TorchRuntime
from longrein.trainer.config import BackendConfig


class FsdpRuntime(TorchRuntime):
    """One rank of FSDP. A single process is a world of size one."""

    def __init__(self, config: BackendConfig, context: RankContext) -> None:
        super().__init__(config, context)
        if context.colocated and self.dims.device.type != "cpu":
            self.config = config.model_copy(update={"cpu_offload": True})

    @override
    def load_model(self, folder: Path, *, head: Head = "tokens", frozen: bool = False) -> FsdpModel:
        return FsdpModel(folder, self.config, self.dims, head=head, frozen=frozen)

    @override
    def load_shared_base(self, folder: Path) -> FsdpSharedBase:
        return FsdpSharedBase(folder, self.config, self.dims)
