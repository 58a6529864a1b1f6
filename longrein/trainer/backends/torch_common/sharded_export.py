"""The `ShardedExport` of the torch backends: which rank reads each element of the weights, and when it may."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.parallel_dims import ParallelDims
from longrein.weights.export import ExportTransform
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.shards import Box
from longrein.weights.tensor_shards import TensorShard

PIECE_ELEMENTS_ON_CPU = 2**20
"""How many elements are compared at once, unless one row of blocks has more. So many stay in a CPU's cache."""
PIECE_ELEMENTS_ON_GPU = 2**24
"""The same on a GPU, where a piece takes about 100 MB beside the next step's activations."""


class ShardSource(Protocol):
    """A model's exported tensors, under their names in the files. Every rank makes each call.

    Each tensor of `whole_tensors` is also in exactly one of the other three.
    """

    def whole_tensors(self) -> Iterator[NamedTensor]:
        """Gather the tensors one after another, as `TrainModel.export_weights` does."""

    def held_shards(self) -> Iterable[TensorShard]:
        """Yield views of this rank's parts of the parameters, which are exported in bf16.

        Boxes of one tensor on two ranks are the same, or have no element in common.
        """

    def gathered_tensors(self) -> Iterable[tuple[str, Tensor]]:
        """Yield, whole and as they are exported, the tensors that may change and that are no boxes of parameters."""

    def fixed_tensors(self) -> Iterable[NamedTensor]:
        """Yield the tensors that are copied from the model's files."""


@dataclass(frozen=True, kw_only=True)
class _TensorMove:
    """A tensor that is brought whole to one rank, because the ranks' borders cut through the transform's blocks."""

    senders: list[tuple[int, Box]]
    """Each box with the rank that sends it, in the order of the ranks."""
    receiver: int


class TorchShardedExport:
    """Divides the reading of a model's weights among the ranks that hold them, and guards them while they are read.

    Each box is cut by rows into pieces. A piece that several ranks hold, as under data parallelism, is read by the one
    that has the least to read. Pieces are views of the live parameters, so whatever changes those must first call
    `wait_until_read`. On a GPU they are read on a stream of their own, beside the kernels of the next step.
    """

    def __init__(self, source: ShardSource, transform: ExportTransform, dims: ParallelDims) -> None:
        self.ranks = TorchCollectives(dims.publishing_group)
        self.seconds_held = 0.0
        self._source = source
        self._transform = transform
        self._device = dims.device
        self._streams: Any = torch.get_device_module(dims.device)
        self._stream = self._streams.Stream()
        self._readings: list[threading.Event] = []
        """An event for each reading that may not have ended, which is set when it has."""
        self._pieces = defaultdict[Box, list[Box]](list)
        """The pieces that this rank reads of each of its boxes."""
        self._moves: list[_TensorMove] = []

        boxes = [shard.box for shard in source.held_shards()]
        boxes += [TensorShard.whole(name, tensor).box for name, tensor in source.gathered_tensors()]
        self._divide(self.ranks.gather_everywhere(boxes, list[Box]))

    def fixed_tensors(self) -> Iterable[NamedTensor]:
        """Yield the tensors that are copied from the model's files."""
        return self._source.fixed_tensors()

    def reading(self) -> AbstractContextManager[Iterable[TensorShard]]:
        """Keep the weights as they are from this call until the block ends, and give this rank's transformed shards."""
        held = {shard.box: shard for shard in self._source.held_shards()}
        views = [piece for shard in held.values() for piece in self._pieces_of(shard)]
        copies = []
        for move in self._moves:
            copies += self._moved(move, held)
        for name, tensor in self._source.gathered_tensors():
            pieces = self._pieces_of(TensorShard.whole(name, tensor))
            copies += [replace(piece, values=piece.values.clone()) for piece in pieces]  # The rest can then be freed.
        self._stream.wait_stream(self._streams.current_stream())  # The optimizer's kernels may still be running.
        ended = threading.Event()
        self._readings.append(ended)
        return self._read(views, copies, ended)

    def wait_until_read(self) -> None:
        """Wait until no thread reads the parameters."""
        while self._readings:
            self._readings.pop().wait()

    def hold_step_until_read(self) -> None:
        """Wait until no thread reads the parameters, and count that time in `seconds_held`."""
        started = time.monotonic()
        self.wait_until_read()
        self.seconds_held += time.monotonic() - started

    @contextmanager
    def _read(
        self, views: list[TensorShard], copies: list[TensorShard], ended: threading.Event
    ) -> Iterator[Iterable[TensorShard]]:
        def transformed() -> Iterator[TensorShard]:
            while copies:  # Each is freed once it has been read.
                yield from self._transform.apply_to_shard(copies.pop())
            for view in views:
                yield from self._transform.apply_to_shard(replace(view, values=view.values.bfloat16()))

        try:
            self._streams.set_device(self._device)  # A new thread is on the first GPU, and would open a context there.
            with self._streams.stream(self._stream):
                yield transformed()
        finally:
            ended.set()

    def _pieces_of(self, shard: TensorShard) -> list[TensorShard]:
        return [shard.part(piece) for piece in self._pieces.get(shard.box, [])]

    def _divide(self, boxes_by_rank: list[list[Box]]) -> None:
        """Decide which rank reads each element. Every rank comes to the same result."""
        holders_by_name = defaultdict[str, dict[Box, list[int]]](dict)
        for rank, boxes in enumerate(boxes_by_rank):
            for box in boxes:
                holders_by_name[box.name].setdefault(box, []).append(rank)
        elements = [0] * self.ranks.size

        def give(box: Box, candidates: Iterable[int]) -> int:
            reader = min(candidates, key=elements.__getitem__)
            elements[reader] += math.prod(box.size)
            return reader

        for name, holders in sorted(holders_by_name.items()):
            shape = next(iter(holders)).shape
            block = self._transform.block_shape(name, shape) or (1,) * len(shape)
            if all(_holds_whole_blocks(box, block) for box in holders):
                for box, ranks in holders.items():
                    for piece in self._cut(box, block):
                        if give(piece, ranks) == self.ranks.rank:
                            self._pieces[box].append(piece)
            else:
                whole = Box(name=name, shape=shape, offset=(0,) * len(shape), size=shape)
                senders = sorted(((ranks[0], box) for box, ranks in holders.items()), key=lambda sender: sender[0])
                move = _TensorMove(senders=senders, receiver=give(whole, range(self.ranks.size)))
                self._moves.append(move)
                if move.receiver == self.ranks.rank:
                    self._pieces[whole] += self._cut(whole, block)

    def _cut(self, box: Box, block: tuple[int, ...]) -> Iterator[Box]:
        """Cut a box into runs of rows, between blocks."""
        if not box.size:
            yield box
            return
        most = PIECE_ELEMENTS_ON_CPU if self._device.type == "cpu" else PIECE_ELEMENTS_ON_GPU
        rows = block[0] * max(1, most // max(1, block[0] * math.prod(box.size[1:])))
        for start in range(0, box.size[0], rows):
            offset = (box.offset[0] + start, *box.offset[1:])
            yield msgspec.structs.replace(box, offset=offset, size=(min(rows, box.size[0] - start), *box.size[1:]))

    def _moved(self, move: _TensorMove, held: dict[Box, TensorShard]) -> list[TensorShard]:
        """Send this rank's boxes of a tensor to its receiver. Returns its pieces there, and nothing elsewhere."""
        is_receiver = move.receiver == self.ranks.rank
        outgoing = [torch.empty(0, dtype=torch.bfloat16, device=self._device)]
        incoming_sizes = [0] * self.ranks.size
        for sender, box in move.senders:
            if sender == self.ranks.rank:
                outgoing.append(held[box].values.to(self._device, torch.bfloat16).flatten())
            if is_receiver:
                incoming_sizes[sender] += math.prod(box.size)
        sent = torch.cat(outgoing)
        sent_sizes = [len(sent) if rank == move.receiver else 0 for rank in range(self.ranks.size)]
        received = sent.new_empty(sum(incoming_sizes))
        dist.all_to_all_single(
            received, sent, output_split_sizes=incoming_sizes, input_split_sizes=sent_sizes, group=dist.group.WORLD
        )
        if not is_receiver:
            return []
        boxes = [box for _, box in move.senders]
        whole = received.new_empty(boxes[0].shape)
        for box, values in zip(boxes, received.split([math.prod(box.size) for box in boxes]), strict=True):
            whole[box.slices] = values.view(box.size)
        return self._pieces_of(TensorShard.whole(boxes[0].name, whole))


def _holds_whole_blocks(box: Box, block: tuple[int, ...]) -> bool:
    """Say whether a box begins between blocks, and ends between blocks or at the tensor's edge."""
    return all(
        run.start % step == 0 and (run.stop % step == 0 or run.stop == size)
        for run, step, size in zip(box.slices, block, box.shape, strict=True)
    )
