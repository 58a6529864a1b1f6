"""The kernels that run a recurrent layer over plain sequences, and which of them a device uses."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from longrein.models.recurrence.cpu_kernels import CpuKernels
from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.segments import Level
from longrein.types.errors import LongreinError


class RecurrenceKernels(Protocol):
    """The two operations of a recurrent layer that carry anything from one token to the next.

    They know nothing of trees. Both are differentiable in every tensor, including the states.
    """

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a causal convolution and SiLU to each channel of one sequence, which is [tokens, channels]."""

    def scan(self, inputs: ScanInputs, level: Level, initial_states: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run a level's segments, which lie end to end. Returns the outputs, and each segment's last state in fp32."""


class FlaKernels:
    """The Triton kernels of flash-linear-attention, for any accelerator."""

    def __init__(self) -> None:
        try:
            from fla.modules.causal_conv1d import causal_conv1d
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule
            from fla.ops.simple_gla import chunk_simple_gla
        except ImportError as error:
            raise LongreinError(
                "On an accelerator, a model with linear attention or Mamba layers needs the kernels of "
                f"flash-linear-attention, which could not be imported: {error}. "
                "Run `pip install 'fla-core>=0.6.2'` where Triton is installed."
            ) from error
        self._causal_conv1d = causal_conv1d
        self._chunk_gated_delta_rule = chunk_gated_delta_rule
        self._chunk_simple_gla = chunk_simple_gla

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a causal convolution and SiLU in one kernel."""
        outputs: Tensor = self._causal_conv1d(inputs[None], weight=weight, bias=bias, activation="silu")[0]
        return outputs.squeeze(0)

    def scan(self, inputs: ScanInputs, level: Level, initial_states: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run a level's segments as one batch of sequences of different lengths."""
        arguments = {
            "v": inputs.value[None],
            "g": inputs.log_decay[None],
            "initial_state": initial_states,
            "output_final_state": True,
            "cu_seqlens": level.cu_seqlens,
            "cu_seqlens_cpu": level.cu_seqlens_cpu,
        }
        if inputs.beta is None:  # Mamba-2's rule is what this library calls simple gated linear attention.
            query = inputs.for_every_head(inputs.query)
            key = inputs.for_every_head(inputs.key)
            outputs, states = self._chunk_simple_gla(query[None], key[None], scale=1.0, **arguments)
        else:
            outputs, states = self._chunk_gated_delta_rule(
                inputs.query[None], inputs.key[None], beta=inputs.beta[None], use_qk_l2norm_in_kernel=True, **arguments
            )
        return outputs.squeeze(0), states


@functools.cache
def kernels_for(device: torch.device) -> RecurrenceKernels:
    """Return the device's kernels, or raise an error that says what to install. No accelerator gets the CPU's."""
    return CpuKernels() if device.type == "cpu" else FlaKernels()
