"""A hardware plugin for vLLM, whose wheel has no CPU kernels.

It is vLLM's own CPU platform, declared as out of tree. So layers take their plain PyTorch paths, and weights keep the
layout that they have on a GPU.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


def register():
    return f"{__name__}.PlainTorch"


class PlainTorch(CpuPlatform):
    _enum = PlatformEnum.OOT

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "plain_kernels.Worker"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # The other needs Triton.

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "plain_kernels.AttentionBackend"

    @classmethod
    def is_sleep_mode_available(cls):
        return True
