"""Megatron's checkpoints: each rank writes its own ranges to one safetensors file.

A key is `name:kind:part:parts:start:end`, and says where in the model the tensor belongs. Megatron's own format is
pickled, so loading one could run code.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from longrein.runtime.files import atomically
from longrein.trainer.backends.megatron.optimizer import MegatronOptimizer
from longrein.trainer.backends.megatron.parameters import LocalParameter
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.types.errors import LongreinError


def tensors_to_save(optimizer: MegatronOptimizer, readable: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Return what this rank's file holds. `readable` gives a tensor's values, even while it is offloaded."""
    tensors = {}
    if dist.get_rank() == 0:
        tensors["updates"] = torch.tensor([optimizer.updates])
    for held in optimizer.ranges:
        parameter = held.parameter
        if parameter.is_duplicate:
            continue
        for kind, tensor in held.state.items():
            key = f"{parameter.spec.name}:{kind}:{parameter.part}:{parameter.parts}:{held.start}:{held.end}"
            tensors[key] = readable(tensor)
    return tensors


def save(tensors: dict[str, Tensor], folder: Path) -> None:
    """Write this rank's file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomically(folder / f"rank-{dist.get_rank()}.safetensors") as draft:
            safetensors.torch.save_file(tensors, draft)
    except (OSError, safetensors.SafetensorError) as error:
        raise LongreinError(f"Cannot write the checkpoint {folder}: {error}") from error


def load(optimizer: MegatronOptimizer, folder: Path) -> None:
    """Read this rank's ranges from the files of any layout."""
    try:
        reader = CheckpointReader(folder)
        optimizer.assign(reader.updates, lambda held, kind: reader.read(held.parameter, kind, held.start, held.end))
    except (OSError, safetensors.SafetensorError, LongreinError) as error:
        cause = str(error).rstrip(".")
        raise LongreinError(
            f"Cannot read the checkpoint {folder}: {cause}. Move it away to resume from the one before."
        ) from error


@dataclass(frozen=True, kw_only=True)
class _StoredRange:
    key: str
    part: int
    parts: int
    start: int
    end: int


class CheckpointReader:
    """A checkpoint's files, from which any range of any layout can be read."""

    def __init__(self, folder: Path) -> None:
        self._stored = StoredTensors(folder)
        self.updates = int(self._stored["updates"])
        self._ranges = defaultdict[tuple[str, str], list[_StoredRange]](list)
        for key in self._stored.names.keys() - {"updates"}:
            name, kind, *numbers = key.split(":")
            part, parts, start, end = map(int, numbers)
            self._ranges[name, kind].append(_StoredRange(key=key, part=part, parts=parts, start=start, end=end))

    def read(self, parameter: LocalParameter, kind: str, start: int, end: int) -> Tensor:
        """Read some elements of this rank's part. A tensor that was split another way is put together first."""
        spec = parameter.spec
        ranges = self._ranges[spec.name, kind]
        if not ranges or ranges[0].parts == parameter.parts:
            return self._elements(spec.name, kind, parameter.part, start, end)
        stored_parts = ranges[0].parts
        shape = spec.part_shape(stored_parts)
        parts = [self._elements(spec.name, kind, part, 0, math.prod(shape)).view(shape) for part in range(stored_parts)]
        return parameter.local_part(spec.joined(parts)).ravel()[start:end]

    def _elements(self, name: str, kind: str, part: int, start: int, end: int) -> Tensor:
        pieces = [
            self._stored[stored.key][max(start - stored.start, 0) : end - stored.start]
            for stored in sorted(self._ranges[name, kind], key=lambda stored: stored.start)
            if stored.part == part and stored.start < end and start < stored.end
        ]
        if sum(map(len, pieces)) != end - start:
            raise LongreinError(f"it lacks part of {name}")
        return torch.cat(pieces)
