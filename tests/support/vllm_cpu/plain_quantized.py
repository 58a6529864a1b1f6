"""A plain PyTorch kernel for vLLM's INT4 linear layers. Importing it registers it."""

import torch
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.platforms.interface import PlatformEnum


def linear(inputs, codes, scales, bias):
    block = torch.ones(codes.shape[0] // scales.shape[0], codes.shape[1] // scales.shape[1])
    weight = (codes.float() * scales.float().kron(block)).bfloat16()
    return torch.nn.functional.linear(inputs, weight.to(inputs.dtype), bias)


class PlainInt4(MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return 0

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        """Give the words another shape, as Marlin does, so that an update must undo that."""
        self._transform_param(layer, self.w_q_name, lambda words: words.data.T.contiguous())

    def apply_weights(self, layer, x, bias=None):
        words, scales, _ = self._get_weight_params(layer)
        codes = (words.T[..., None] >> torch.arange(0, 32, 4)) & 15
        return linear(x, codes.flatten(1) - 8, scales, bias)


register_linear_kernel(PlainInt4, PlatformEnum.OOT, "mp")
