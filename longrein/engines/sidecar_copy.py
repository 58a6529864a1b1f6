"""A sidecar's copy of the weights, and the patches that have led to it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from typing_extensions import override

from longrein.runtime.files import remove
from longrein.runtime.memory import HAS_MEMORY_FILES, can_spare, create_memory_file
from longrein.telemetry.logs import warn_once
from longrein.weights.codec import Bits, CorruptWeights, TensorChange, count_changes
from longrein.weights.deltas import Delta
from longrein.weights.folders import WEIGHTS_FILE
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.patches import write_patch

_MOST_PATCHES = 4
"""An engine that is more versions behind than this reloads."""
_MOST_PATCHED_SHARE = 0.25
"""So does one that lacks more than this share of the elements, as their patches would near the model's own size."""
_BYTES_PER_CHANGE = 22
"""The most memory that a changed bf16 element takes while its patch is being written."""
_BLOCK_BYTES = 2**26


@dataclass(frozen=True, kw_only=True)
class _Patch:
    parent: str
    """The checksum of the weights that it changes."""
    elements: int
    path: Path
    file: BinaryIO


class _MappedCheckpoint(LocalCheckpoint):
    """A checkpoint that stays mapped. A delta touches nearly every page, and mapping those anew would cost the most."""

    @override
    def bits(self, name: str) -> Bits:
        start, end, dtype = self._place_of(name)
        return self._bytes[start:end].view(dtype)

    @functools.cached_property
    def _bytes(self) -> Bits:
        return np.asarray(np.memmap(self.path, np.uint8, "r+"))


class SidecarCopy:
    """One line of versions on an engine's host, as the file `model.safetensors` of a folder.

    A snapshot replaces the file, and a delta changes it in place. Either is taken whole, or raises `CorruptWeights` and
    changes nothing. With `for_patching`, the last few deltas are also kept as patches for the engine, and the files lie
    in memory. On a disk, a change to one element in a hundred would have nearly every page written again.
    """

    def __init__(self, folder: Path, *, for_patching: bool) -> None:
        self.folder = folder
        self.for_patching = for_patching
        self.checkpoint: LocalCheckpoint | None = None
        """None before the first snapshot."""
        self._memory_file: BinaryIO | None = None
        self._patches: list[_Patch] = []
        """Oldest first. The last leads to the copy."""
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def checksum(self) -> str | None:
        """The checksum of the copy, or None before the first snapshot."""
        return self.checkpoint.checksum if self.checkpoint else None

    def take_snapshot(self, snapshot: Path, checksum: str) -> None:
        """Replace the copy by a snapshot, whose file is used up."""
        memory_file = _move_to_memory(snapshot) if self.for_patching else None
        try:
            checkpoint = _MappedCheckpoint(snapshot, checksum)
        except CorruptWeights as error:
            if memory_file is not None:
                memory_file.close()
            raise CorruptWeights(f"The snapshot is damaged: {error}.") from error
        checkpoint.move_to(self.folder / WEIGHTS_FILE)
        self.close()
        self.checkpoint = checkpoint
        self._memory_file = memory_file

    def take_delta(self, delta: Delta, checksum: str) -> None:
        """Change the copy by a delta, which must lead to `checksum`."""
        if self.checkpoint is None:
            raise CorruptWeights("This host needs a snapshot before it can take deltas.")
        checkpoint = self.checkpoint
        try:
            changes = list(checkpoint.decode(delta)) if self._is_worth_a_patch(checkpoint, delta) else None
            checkpoint.check(changes or checkpoint.decode(delta), checksum)
        except CorruptWeights as error:
            raise CorruptWeights(f"The delta is damaged: {error}.") from error
        if changes is None:
            self.drop_patches()
        elif checksum != self.checksum:
            self._add_patch(checkpoint, changes)
        checkpoint.write(changes or checkpoint.decode(delta), checksum)

    def patches_since(self, checksum: str | None) -> list[Path] | None:
        """List the patches that take the weights with this checksum to the copy. Returns None if they are not kept."""
        if checksum == self.checksum:
            return []
        parents = [patch.parent for patch in self._patches]
        if checksum not in parents:
            return None
        return [patch.path for patch in self._patches[parents.index(checksum) :]]

    def drop_patches(self, keep: int = 0) -> None:
        """Free all the patches but the newest `keep`."""
        while len(self._patches) > keep:
            patch = self._patches.pop(0)
            remove(patch.path)
            patch.file.close()

    def close(self) -> None:
        """Free the memory of the copy and of its patches."""
        self.drop_patches()
        self.checkpoint = None
        if self._memory_file is not None:
            self._memory_file.close()

    def _is_worth_a_patch(self, checkpoint: LocalCheckpoint, delta: Delta) -> bool:
        """Say whether to hold all of a delta's changes in memory. If not, it is decoded twice, a tensor at a time."""
        if not self.for_patching:
            return False
        elements = sum(count_changes(parts, checkpoint.bits(name).itemsize) for name, parts in delta.parts.items())
        if elements > _most_patched_elements(checkpoint):
            return False
        size = elements * _BYTES_PER_CHANGE
        return size < _BLOCK_BYTES or can_spare(size)

    def _add_patch(self, checkpoint: LocalCheckpoint, changes: Sequence[TensorChange]) -> None:
        parent = checkpoint.checksum
        elements = sum(len(change.indices) for change in changes)
        room = _most_patched_elements(checkpoint) - elements
        while self._patches and (
            len(self._patches) >= _MOST_PATCHES
            or sum(patch.elements for patch in self._patches) > room
            or any(patch.parent == parent for patch in self._patches)  # A rollback has come back to these weights.
        ):
            self.drop_patches(keep=len(self._patches) - 1)
        # Every node of an engine must give it the same name, and no engine must take it for a part of the model.
        path = self.folder / f"{parent}.patch"
        file = path.open("wb") if self._memory_file is None else create_memory_file(path)
        self._patches.append(_Patch(parent=parent, elements=elements, path=path, file=file))
        try:
            write_patch(file, changes, checkpoint.digests())
        except BaseException:
            self.drop_patches()
            raise


def _most_patched_elements(checkpoint: LocalCheckpoint) -> float:
    return _MOST_PATCHED_SHARE * sum(math.prod(tensor.shape) for tensor in checkpoint.digests())


def _move_to_memory(path: Path) -> BinaryIO | None:
    """Replace a file by a link to the same bytes in memory. If memory is short, it stays, and None is returned."""
    size = path.stat().st_size
    if HAS_MEMORY_FILES:
        link = path.with_name(f"{path.name}.memory")
        memory_file = create_memory_file(link)
        with path.open("rb") as source:
            # The machine's other sidecars may be doing the same, so this is asked again for each block.
            while memory_file.tell() < size and can_spare(size - memory_file.tell()):
                memory_file.write(source.read(_BLOCK_BYTES))
        if memory_file.tell() == size:
            memory_file.flush()
            link.replace(path)
            return memory_file
        link.unlink()
        memory_file.close()
    warn_once(
        f"The sidecar keeps its copy of the weights on disk, where each update writes most of its {size / 1e9:.1f} GB "
        "again. To keep it in memory, it needs Linux, and that much memory with a quarter of the host's to spare."
    )
    return None
