"""The Megatron backend in one of the trainer's processes."""

from importlib.metadata import version
from pathlib import Path

from typing_extensions import override

from longrein.runtime.accelerator import ASCEND, accelerator_of
from longrein.telemetry.logs import log
from longrein.trainer.backends import compat
from longrein.trainer.backends.base import Head, RankContext, TrainModel
from longrein.trainer.backends.megatron.config import MegatronBackend
from longrein.trainer.backends.torch_common.runtime import TorchRuntime
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError

_EMULATION_WARNING = (
    "The trainer sees no GPU, so Megatron runs on the CPU with CUDA emulated. That is only for trying a config. "
    "If this machine has GPUs, check their driver and CUDA_VISIBLE_DEVICES."
)


class MegatronRuntime(TorchRuntime):
    """One rank of megatron-core. It patches that library first, so nothing imports the library before this starts."""

    def __init__(self, config: BackendConfig, context: RankContext) -> None:
        super().__init__(config, context)
        if accelerator_of(self.dims.device) is ASCEND:
            raise LongreinError('megatron-core runs only on CUDA and ROCm. On NPUs, set trainer.backend = "fsdp".')
        compat.silence_megatron()
        if self.dims.device.type == "cpu":
            compat.enable_cpu_emulation()
            self.warnings = [_EMULATION_WARNING]
        assert isinstance(config.backend, MegatronBackend)
        if config.backend.transformer_engine and self.dims.device.type == "cpu":
            raise LongreinError("Transformer Engine needs a GPU. Remove trainer.backend.transformer_engine.")
        _form_groups(config)
        state = "on" if config.backend.transformer_engine else "off"
        log.info(f"This rank runs megatron-core {version('megatron-core')}, with Transformer Engine {state}.")

    @override
    def load_model(self, folder: Path, *, head: Head = "tokens", frozen: bool = False) -> TrainModel:
        from longrein.trainer.backends.megatron.model import MegatronModel

        return MegatronModel(folder, self.config, self.dims, head=head, frozen=frozen)


def _form_groups(config: BackendConfig) -> None:
    """Form Megatron's process groups, whose ranks are in the same order as in `ParallelDims`."""
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(
        config.tensor_parallel,
        config.pipeline_parallel,
        context_parallel_size=config.context_parallel,
        expert_model_parallel_size=config.expert_parallel,
        expert_tensor_parallel_size=1,  # An expert is never split.
        distributed_timeout_minutes=config.collective_timeout / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
