"""A rank's parts of a model's parameters, as boxes of the tensors in the model's files."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from longrein.trainer.backends.torch_common.pretrained import PartIndices, runs_of
from longrein.weights.tensor_shards import TensorShard


class PartLayout:
    """Where the elements of a rank's part of a tensor lie in the whole tensor. Elements that pad it lie nowhere."""

    def __init__(self, shape: Sequence[int], indices: PartIndices) -> None:
        self._shape = tuple(shape)
        runs_by_dim = []
        for dim, size in enumerate(shape):
            runs = runs_of(indices[dim]) if dim in indices else [slice(0, size)]
            ends = list(itertools.accumulate(run.stop - run.start for run in runs))
            runs_by_dim.append(
                [(run.start, slice(end - (run.stop - run.start), end)) for run, end in zip(runs, ends, strict=True)]
            )
        self._boxes = list(itertools.product(*runs_by_dim))
        """For each box and dimension, its first index in the whole tensor and its indices in the part."""

    def shards(self, name: str, part: Tensor) -> Iterator[TensorShard]:
        """Yield views of the part, one for each box."""
        for box in self._boxes:
            offset = tuple(start for start, _ in box)
            values = part[tuple(in_part for _, in_part in box)]
            yield TensorShard(name=name, shape=self._shape, offset=offset, values=values)


def experts_apart(stack: TensorShard, names_by_projection: Sequence[Sequence[str]]) -> Iterator[TensorShard]:
    """Turn a box of a layer's stacked experts into boxes of each expert's projections, which it fuses by rows."""
    first_expert, first_row, *later_offsets = stack.offset
    _, fused_rows, *later_sizes = stack.shape
    rows = fused_rows // len(names_by_projection)
    for projection, names in enumerate(names_by_projection):
        start = max(first_row, projection * rows)
        stop = min(first_row + stack.values.shape[1], (projection + 1) * rows)
        if start >= stop:
            continue
        offset = (start - projection * rows, *later_offsets)
        for expert, values in enumerate(stack.values[:, start - first_row : stop - first_row], first_expert):
            yield TensorShard(name=names[expert], shape=(rows, *later_sizes), offset=offset, values=values)
