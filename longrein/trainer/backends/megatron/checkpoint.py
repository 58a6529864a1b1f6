"""Each rank writes its own ranges to one safetensors file, under keys that say where in the model each belongs.

A key is `name:kind:part:parts:start:end`. Megatron's own format is pickled, so loading one could run code.
"""

import math
from collections import defaultdict
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from longrein.runtime.files import atomically
from longrein.trainer.backends.megatron.optimizer import Optimizer
from longrein.trainer.backends.megatron.slots import Slot
from longrein.trainer.backends.tensors import Stored
from longrein.types.errors import LongreinError


def save(optimizer: Optimizer, folder: Path) -> None:
    tensors = {} if dist.get_rank() else {"updates": torch.tensor([optimizer.updates])}
    for own in (own for own in optimizer.ranges if not own.slot.copy):
        for kind, tensor in own.state.items():
            tensors[f"{own.slot.shape.name}:{kind}:{own.slot.part}:{own.slot.parts}:{own.start}:{own.end}"] = tensor
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomically(folder / f"rank-{dist.get_rank()}.safetensors") as draft:
            safetensors.torch.save_file(tensors, draft)
    except (OSError, safetensors.SafetensorError) as error:
        raise LongreinError(f"Cannot write the checkpoint {folder}: {error}") from error


def load(optimizer: Optimizer, folder: Path) -> None:
    try:
        saved = Saved(folder)
        optimizer.assign(saved.updates, lambda own, kind: saved.read(own.slot, kind, own.start, own.end))
    except (OSError, safetensors.SafetensorError, LongreinError) as error:
        cause = str(error).rstrip(".")
        raise LongreinError(
            f"Cannot read the checkpoint {folder}: {cause}. Move it away to resume from the one before."
        ) from error


class Saved:
    def __init__(self, folder: Path) -> None:
        self._stored = Stored(folder)
        self.updates = int(self._stored["updates"])
        self._pieces = defaultdict[tuple[str, str], list[tuple[int, ...]]](list)
        for name, kind, *numbers in (key.split(":") for key in self._stored.names if key != "updates"):
            self._pieces[name, kind].append(tuple(map(int, numbers)))

    def read(self, slot: Slot, kind: str, start: int, end: int) -> Tensor:
        """Those elements of the slot. If it was split another way, it is put together first."""
        shape, pieces = slot.shape, self._pieces[slot.shape.name, kind]
        if not pieces or (parts := pieces[0][1]) == slot.parts:
            return self._run(shape.name, kind, slot.part, start, end)
        sizes = shape.part_shape(parts)
        whole = shape.joined([self._run(shape.name, kind, n, 0, math.prod(sizes)).view(sizes) for n in range(parts)])
        return slot.own(whole).ravel()[start:end]

    def _run(self, name: str, kind: str, wanted: int, start: int, end: int) -> Tensor:
        runs = [
            self._stored[f"{name}:{kind}:{part}:{parts}:{first}:{last}"][max(start - first, 0) : end - first]
            for part, parts, first, last in sorted(self._pieces[name, kind])
            if part == wanted and first < end and start < last
        ]
        if sum(map(len, runs)) != end - start:
            raise LongreinError(f"it lacks part of {name}")
        return torch.cat(runs)
