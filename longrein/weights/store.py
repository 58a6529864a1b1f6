"""A run's `weights/` folder: every version as a delta from its parent, with a snapshot now and then."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import msgspec

from longrein.runtime.files import read_record, write_record
from longrein.runtime.run_folder import PolicyFolder
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.codec import CorruptWeights
from longrein.weights.local_checkpoint import LocalCheckpoint

FORMAT = 2
"""The format of a version's record. Format 1 has the same fields, and another kind of checksum."""
SCHEME = "tinker://"
"""A policy whose id starts so is a Tinker client's sampler, and the rest of the id is its folder."""
_ADAPTER_RECORD = "adapter.json"


class WeightStore:
    """The versions of one policy, as files in one folder.

    Each version has a JSON record, and a delta from its parent unless it is the first. Some also have a snapshot, which
    is the whole model. A version exists once its record does, and that is written last. Records are never deleted, but
    old deltas and snapshots are.
    """

    def __init__(self, weights_dir: Path, policy: str = DEFAULT_POLICY) -> None:
        self.policy = policy
        self.folder = weights_dir / policy.removeprefix(SCHEME)

    @classmethod
    def of(cls, policy: PolicyFolder) -> Self:
        """Open the store of one of a run's policies."""
        return cls(policy.run.weights, policy.id)

    def record(self, number: int) -> Path:
        """Return the path of a version's JSON record."""
        return self._path(number, "json")

    def delta(self, number: int) -> Path:
        """Return the path of a version's delta from its parent."""
        return self._path(number, "delta")

    def snapshot(self, number: int) -> Path:
        """Return the path of a version's snapshot, a safetensors file that exists for only some versions."""
        return self._path(number, "safetensors")

    def numbers(self) -> list[int]:
        """List the numbers of all versions, in order."""
        return sorted(int(path.stem) for path in self.folder.glob("[0-9]*.json"))

    def version(self, number: int) -> Version:
        """Read a version's record."""
        path = self.record(number)
        try:
            return read_record(path, Version, FORMAT, earlier_formats=[1])
        except (OSError, msgspec.DecodeError) as error:
            raise CorruptWeights(f"Cannot read {path}: {error}.", path) from error

    def add(self, version: Version) -> None:
        """Record a version whose files are in place."""
        write_record(self.record(version.number), {"format": FORMAT, **msgspec.structs.asdict(version)})

    def adapter(self) -> LoRAMetadata | None:
        """Read which LoRA adapter the versions are of. Returns None if they are of the whole model."""
        path = self.folder / _ADAPTER_RECORD
        if not path.exists():
            return None
        try:
            return read_record(path, LoRAMetadata, None)
        except msgspec.DecodeError as error:
            raise LongreinError(f"Cannot read {path}: {error}. Restore it from a copy.") from error

    def describe_adapter(self, adapter: LoRAMetadata | None) -> None:
        """Record which LoRA adapter the versions are of or, with None, that they are of the whole model."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / _ADAPTER_RECORD
        path.unlink(missing_ok=True)
        if adapter is not None:
            write_record(path, adapter)

    def files_to_reach(self, number: int, held: str | None) -> list[tuple[Version, Path]]:
        """List the files that take a copy with the checksum `held` to a version, each with the version that it gives.

        They are deltas, in order, after a snapshot if one is on the way. With None for `held`, there is no copy yet.
        """
        files = []
        version = self.version(number)
        while version.checksum != held:
            parent = None if version.parent is None else self.version(version.parent)
            snapshot = self.snapshot(version.number)
            if parent is None or (parent.checksum != held and snapshot.exists()):
                files.append((version, snapshot))
                break
            files.append((version, self.delta(version.number)))
            version = parent
        return files[::-1]

    def materialize(self, number: int, path: Path, checkpoint: LocalCheckpoint | None = None) -> LocalCheckpoint:
        """Build a version as one file at `path`. `checkpoint` is what is there already, which is used if it helps."""
        held = checkpoint.checksum if checkpoint else None
        for version, file in self.files_to_reach(number, held):
            if not file.exists():
                raise CorruptWeights(f"Version {number} needs {file}, which is missing (see keep_snapshots).", file)
            if checkpoint is not None and file.suffix == ".delta":
                checkpoint.apply(file, version.checksum)
            else:
                checkpoint = _copy_snapshot(file, path, version)
        assert checkpoint is not None
        return checkpoint

    def kept(self) -> set[int]:
        """Find the versions that can still be rebuilt."""
        kept = set[int]()
        for number in self.numbers():
            if self.snapshot(number).exists() or (self.delta(number).exists() and self.version(number).parent in kept):
                kept.add(number)
        return kept

    def prune(self, snapshots: int, spared: Iterable[int]) -> None:
        """Delete the files from before the last so many snapshots, but for those that `spared` versions rest on."""
        snapshot_files = list(self.folder.glob("[0-9]*.safetensors"))
        if len(snapshot_files) <= snapshots:
            return
        oldest_kept = sorted(int(path.stem) for path in snapshot_files)[-snapshots]
        needed = set[Path]()
        for number in (*spared, self.numbers()[-1]):
            needed.update(path for _, path in self.files_to_reach(number, None))
        for path in (*snapshot_files, *self.folder.glob("[0-9]*.delta")):
            if int(path.stem) < oldest_kept and path not in needed:
                path.unlink()

    def _path(self, number: int, suffix: str) -> Path:
        return self.folder / f"{number:06}.{suffix}"


def _copy_snapshot(snapshot: Path, target: Path, version: Version) -> LocalCheckpoint:
    shutil.copyfile(snapshot, target)
    try:
        return LocalCheckpoint(target, version.checksum)
    except CorruptWeights as error:
        raise CorruptWeights(f"The snapshot {snapshot} is damaged: {error}.", snapshot) from error
