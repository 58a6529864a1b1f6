"""A causal convolution and a recurrent scan over a tree, as pure functions. A node sees its ancestors alone."""

import torch
from torch import Tensor

from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.kernels import kernels_for
from longrein.models.recurrence.segments import Segments


def tree_convolution(
    segments: Segments,
    inputs: Tensor,  # [nodes, channels]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None,  # [channels]
    histories: Tensor | None = None,  # [roots, width - 1, channels]
) -> tuple[Tensor, Tensor]:
    """Convolve each channel along each branch, and apply SiLU. The inputs before a root are its history, or zeros.

    Returns the outputs, and the history that follows each saved node.
    """
    channels, width = weight.shape
    if histories is None:
        histories = inputs.new_zeros(segments.root_count, width - 1, channels)
    rows = segments.convolution_rows(width - 1)
    table = torch.cat([histories.flatten(0, 1), inputs])
    outputs = kernels_for(inputs.device).convolve(table.index_select(0, rows.inputs), weight, bias)
    return outputs.index_select(0, rows.outputs), table[rows.saved]


def tree_scan(
    segments: Segments,
    inputs: ScanInputs,
    root_states: Tensor | None = None,  # [roots, heads, key width, value width], in fp32
) -> tuple[Tensor, Tensor]:
    """Run the recurrence along each branch. A root starts from its given state, or from zeros.

    Returns the outputs as [nodes, heads, value width], and the state after each saved node.
    """
    kernels = kernels_for(inputs.value.device)
    # One split serves all levels, since the gradient of each slice would be as large as the whole tensor.
    sizes = [int(level.lengths.sum()) for level in segments.levels]
    parts_by_name = {
        name: tensor.index_select(0, segments.nodes_by_level).split(sizes) for name, tensor in inputs.tensors().items()
    }
    states = root_states
    outputs = []
    saved_states = []
    for number, level in enumerate(segments.levels):
        level_inputs = ScanInputs(**{name: parts[number] for name, parts in parts_by_name.items()})
        initial_states = None if states is None else states.index_select(0, level.parents)
        level_outputs, states = kernels.scan(level_inputs, level, initial_states)
        outputs.append(level_outputs)
        saved_states.append(states.index_select(0, level.saved))
    return torch.cat(outputs).index_select(0, segments.node_places), torch.cat(saved_states)[segments.saved_places]
