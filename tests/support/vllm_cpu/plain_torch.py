"""A hardware plugin for vLLM, whose wheel has no CPU kernels. Its server and scheduler run as they are."""

from vllm.platforms.interface import Platform, PlatformEnum


def register():
    return f"{__name__}.PlainTorch"


class PlainTorch(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "plain_worker.Worker"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        pass

    @classmethod
    def is_sleep_mode_available(cls):
        return True
