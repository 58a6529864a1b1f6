"""The recurrent layers' view of a tree, in which a branch starts from the state of the node that it forks from."""

from functools import cached_property

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.segments import Segments
from longrein.models.recurrence.tree import tree_convolution, tree_scan
from longrein.trainer.backends.torch_common.all_to_all import SeqAllToAll
from longrein.trainer.packing import PackedTree

_NODES = 0
_HEADS = 1
"""The dimension of a scan's heads, and of a convolution's channels."""


class TreeRecurrence:
    """The `Recurrence` of one tree. Its methods take and return this rank's nodes.

    With context parallelism, each rank trades its share of the nodes for a share of the heads, as in attention.
    """

    def __init__(self, tree: PackedTree, device: torch.device, context: DeviceMesh) -> None:
        self._tree = tree
        self._device = device
        self._context = context
        self.calls = 0
        """The number of scans so far."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, *, layer: int) -> Tensor:
        """Apply a causal convolution of [channels, width] and SiLU to inputs of [nodes, channels]."""
        weight = self._own_channels(weight)
        bias = None if bias is None else self._own_channels(bias)
        outputs, _ = tree_convolution(self._segments, self._trade(inputs, _HEADS, _NODES), weight, bias)
        return self._trade(outputs, _NODES, _HEADS)

    def scan(self, inputs: ScanInputs, *, layer: int) -> Tensor:
        """Return each node's output, as [nodes, heads, value width]."""
        self.calls += 1
        traded = {name: self._trade(tensor, _HEADS, _NODES) for name, tensor in inputs.tensors().items()}
        outputs, _ = tree_scan(self._segments, ScanInputs(**traded))
        return self._trade(outputs, _NODES, _HEADS)

    @cached_property
    def _segments(self) -> Segments:
        return Segments(self._tree.parents(), self._device)

    def _own_channels(self, parameter: Tensor) -> Tensor:
        return parameter.chunk(self._context.size())[self._context.get_local_rank()]

    def _trade(self, tensor: Tensor, divide: int, join: int) -> Tensor:
        if self._context.size() == 1:
            return tensor
        traded: Tensor = SeqAllToAll.apply(tensor, self._context, divide, join)
        return traded
