"""Megatron's checkpoints: each rank writes its own ranges to one safetensors file.

A key is `name:kind:part:parts:start:end`, and says where in the model the tensor belongs. Megatron's own format is
pickled, so loading one could run code.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from longrein.runtime.files import atomically
from longrein.trainer.backends.megatron import checkpoint_format_1
from longrein.trainer.backends.megatron.optimizer import MegatronOptimizer
from longrein.trainer.backends.megatron.parameters import LocalParameter, ParameterSpec
from longrein.trainer.backends.torch_common.pretrained import part_of
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.types.errors import LongreinError

FORMAT = 2


def tensors_to_save(optimizer: MegatronOptimizer, readable: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Return what this rank's file holds. `readable` gives a tensor's values, even while it is offloaded."""
    tensors = {}
    if dist.get_rank() == 0:
        tensors["updates"] = torch.tensor([optimizer.updates])
        tensors["format"] = torch.tensor([FORMAT])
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


def load(optimizer: MegatronOptimizer, folder: Path, text_config: Any) -> None:
    """Read this rank's ranges from the files of any layout."""
    with _naming_damage(folder):
        reader = CheckpointReader(StoredTensors(folder), text_config)
        optimizer.assign(reader.updates, lambda held, kind: reader.read(held.parameter, kind, held.start, held.end))


def files_with(optimizer: MegatronOptimizer, folder: Path, text_config: Any) -> list[Path]:
    """List the files from which `load` would read this rank's ranges. Only their headers are read."""
    with _naming_damage(folder):
        headers = _HeadersAlone(folder)
        reader = CheckpointReader(headers, text_config)
        for held in optimizer.ranges:
            reader.read(held.parameter, "master", held.start, held.end)  # A range's moments are in the same file.
    return sorted(headers.files_asked_for)


class _HeadersAlone(StoredTensors):
    """Gives zeros in place of each tensor, and notes the file that has it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.files_asked_for: set[Path] = set()

    @override
    def __getitem__(self, name: str) -> Tensor:
        shape = self.empty(name).shape
        self.files_asked_for.add(self.names[name])
        return torch.zeros(()).expand(shape)


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError, LongreinError) as error:
        cause = str(error).rstrip(".")
        raise LongreinError(
            f"Cannot read the checkpoint {folder}: {cause}. Move it away to resume from the one before."
        ) from error


@dataclass(frozen=True, kw_only=True)
class _StoredRange:
    key: str
    kind: str
    part: int
    parts: int
    start: int
    end: int


class CheckpointReader:
    """A checkpoint's files, from which any range of any layout can be read."""

    def __init__(self, stored: StoredTensors, text_config: Any) -> None:
        self._stored = stored
        self._text_config = text_config
        self.updates = int(self._stored["updates"])
        self._format = int(self._stored["format"]) if "format" in self._stored.names else 1
        if self._format > FORMAT:
            raise LongreinError(f"it has format {self._format}, which only a newer Longrein reads")
        self._ranges = defaultdict[str, list[_StoredRange]](list)
        for key in self._stored.names.keys() - {"updates", "format"}:
            name, kind, *numbers = key.split(":")
            part, parts, start, end = map(int, numbers)
            self._ranges[name].append(_StoredRange(key=key, kind=kind, part=part, parts=parts, start=start, end=end))

    def read(self, parameter: LocalParameter, kind: str, start: int, end: int) -> Tensor:
        """Read some elements of this rank's part."""
        spec = parameter.spec
        stored_parts = self._part_count(spec)
        if stored_parts == parameter.parts:
            return self._elements(spec, kind, parameter.part, start, end)
        if spec.split_dim == 0 and not spec.sections:
            offset = parameter.part * parameter.tensor.numel()
            return self._elements_of_whole(spec, kind, offset + start, offset + end)
        shape = spec.part_shape(stored_parts)
        parts = [self._elements(spec, kind, part, 0, math.prod(shape)).view(shape) for part in range(stored_parts)]
        return part_of(spec.joined(parts), spec.part_indices(parameter.part, parameter.parts)).ravel()[start:end]

    def _elements_of_whole(self, spec: ParameterSpec, kind: str, start: int, end: int) -> Tensor:
        """Read from a tensor whose parts follow one another, such as experts, which may not all fit in memory."""
        stored_parts = self._part_count(spec)
        part_size = math.prod(spec.part_shape(stored_parts))
        elements = torch.zeros(end - start)  # A vocabulary may have been stored with less padding.
        for part in range(stored_parts):
            offset = part * part_size
            first = max(start, offset)
            last = min(end, offset + part_size)
            if first < last:
                elements[first - start : last - start] = self._elements(spec, kind, part, first - offset, last - offset)
        return elements

    def _part_count(self, spec: ParameterSpec) -> int:
        if self._format == 1 and spec.is_routed_experts:
            return spec.shape[0]
        return self._ranges_of(self._holder(spec, 0))[0].parts

    def _holder(self, spec: ParameterSpec, part: int) -> str:
        """Return the name under which a part of a tensor is stored."""
        if self._format == 1:
            return checkpoint_format_1.stored_name(spec.name, self._ranges, expert=part)
        return spec.name

    def _elements(self, spec: ParameterSpec, kind: str, part: int, start: int, end: int) -> Tensor:
        holder = self._holder(spec, part)
        if holder == spec.name:
            return self._stored_elements(holder, kind, part, start, end)
        ranges = self._ranges_of(holder)
        holder_part = 0 if spec.is_routed_experts else part
        fused = self._stored_elements(holder, kind, holder_part, 0, max(stored.end for stored in ranges))
        elements = checkpoint_format_1.unfuse(spec.name, holder, fused, ranges[0].parts, self._text_config)
        if len(elements) != math.prod(spec.part_shape(self._part_count(spec))):
            raise LongreinError(f"it lacks part of {spec.name}")
        return elements[start:end]

    def _stored_elements(self, name: str, kind: str, part: int, start: int, end: int) -> Tensor:
        pieces = [
            self._stored[stored.key][max(start - stored.start, 0) : end - stored.start]
            for stored in sorted(self._ranges_of(name), key=lambda stored: stored.start)
            if (stored.kind, stored.part) == (kind, part) and stored.start < end and start < stored.end
        ]
        if sum(map(len, pieces)) != end - start:
            raise LongreinError(f"it lacks part of {name}")
        return torch.cat(pieces)

    def _ranges_of(self, name: str) -> list[_StoredRange]:
        if name not in self._ranges:
            raise LongreinError(f"it lacks {name}")
        return self._ranges[name]
