"""A recurrent layer's kernels in plain torch, whose time and memory grow in step with the tokens in both passes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.segments import Indices, Level

_CHUNK_TOKENS = 64
_NORM_EPSILON = 1e-6
"""What flash-linear-attention and transformers add to the squared length of a query or key."""


class CpuKernels:
    """The kernels for a CPU. The scan takes a chunk of tokens at a time, in fp32, as in arXiv:2412.06464."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a causal convolution and SiLU."""
        channels, width = weight.shape
        padded = functional.pad(inputs, (0, 0, width - 1, 0))
        # As an image of one row with its channels last, the input is not transposed in memory.
        image = padded[None, None].permute(0, 3, 1, 2)
        outputs = functional.conv2d(image, weight[:, None, None], bias, groups=channels)
        return functional.silu(outputs.permute(0, 2, 3, 1).reshape(inputs.shape))

    def scan(self, inputs: ScanInputs, level: Level, initial_states: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run a level's segments side by side."""
        chunks = _Chunks(level.lengths)
        query = inputs.query.float()
        key = inputs.key.float()
        if inputs.beta is not None:
            query = _unit_length(query) * query.shape[-1] ** -0.5
            key = _unit_length(key)
        queries = chunks.cut(inputs.for_every_head(query))
        keys = chunks.cut(inputs.for_every_head(key))
        values = chunks.cut(inputs.value.float())
        log_decays = chunks.cut(inputs.log_decay[..., None])
        betas = [None] * len(values) if inputs.beta is None else chunks.cut(inputs.beta.float()[..., None])

        _, heads, value_width = inputs.value.shape
        states = initial_states
        if states is None:
            states = key.new_zeros(len(level.lengths), heads, key.shape[-1], value_width)
        outputs = []
        ended = []  # The shortest segments end first, and they are the last ones.
        for query, key, value, log_decay, beta in zip(queries, keys, values, log_decays, betas, strict=True):
            if len(query) < len(states):
                states, ended_states = states.split([len(query), len(states) - len(query)])
                ended.append(ended_states)
            round_outputs, states = _scan_chunk(states, query, key, value, log_decay, beta)
            outputs.append(round_outputs)
        return chunks.join(outputs).to(inputs.value.dtype), torch.cat([states, *reversed(ended)])


class _Chunks:
    """Segments, the longest first, cut into chunks. Round `n` has chunk `n` of each segment that is so long.

    The rounds come from one split and go into one concatenation. To index a tensor in each round would make the
    backward pass quadratic, since every such gradient is as large as the whole tensor.
    """

    def __init__(self, lengths: Indices) -> None:
        self._size = min(_CHUNK_TOKENS, int(lengths[0]))
        round_sizes = (lengths > np.arange(0, lengths[0], self._size)[:, None]).sum(1)
        self._round_sizes: list[int] = round_sizes.tolist()
        segments = np.arange(len(lengths)).repeat(lengths)
        rounds, offsets = np.divmod(np.concatenate([np.arange(length) for length in lengths]), self._size)
        chunks = (round_sizes.cumsum() - round_sizes)[rounds] + segments
        self._places = torch.from_numpy(chunks * self._size + offsets)

    def cut(self, tensor: Tensor) -> list[Tensor]:
        """Turn [tokens, heads, width] into a [segments, heads, chunk, width] for each round.

        Zeros fill up the last chunk of a segment. They neither decay its state nor write to it.
        """
        padded = tensor.new_zeros(sum(self._round_sizes) * self._size, *tensor.shape[1:])
        padded.index_copy_(0, self._places, tensor)
        return list(padded.unflatten(0, (-1, self._size)).transpose(1, 2).contiguous().split(self._round_sizes))

    def join(self, rounds: list[Tensor]) -> Tensor:
        """Undo `cut`."""
        return torch.cat([chunks.transpose(1, 2) for chunks in rounds]).flatten(0, 1).index_select(0, self._places)


def _scan_chunk(
    states: Tensor,  # [segments, heads, key width, value width]
    query: Tensor,  # [segments, heads, chunk, key width]
    key: Tensor,  # [segments, heads, chunk, key width]
    value: Tensor,  # [segments, heads, chunk, value width]
    log_decay: Tensor,  # [segments, heads, chunk, 1]
    beta: Tensor | None,  # [segments, heads, chunk, 1]
) -> tuple[Tensor, Tensor]:
    """Return the outputs of one chunk of each segment, and the states after it."""
    since_start = log_decay.cumsum(-2)
    decay_since_start = since_start.exp()
    # Row i, column j is the decay from token j to token i. The inner `tril` keeps the exponential from overflowing.
    decay_between = (since_start - since_start.mT).tril().exp().tril()
    written = value
    if beta is not None:
        # A token writes what the state fails to predict, which depends on what the chunk's earlier tokens wrote.
        unpredicted = value - decay_since_start * (key @ states)
        overlaps = beta * decay_between * (key @ key.mT)
        written = torch.linalg.solve_triangular(overlaps, beta * unpredicted, upper=False, unitriangular=True)
    outputs = decay_since_start * (query @ states) + (decay_between * (query @ key.mT)) @ written
    decay_until_end = decay_between[..., -1, :, None]
    return outputs, decay_since_start[..., -1:, :] * states + (decay_until_end * key).mT @ written


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
