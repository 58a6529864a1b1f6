"""A run's `weights/` folder: every version as a delta from its parent, with a snapshot now and then."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import msgspec

from longrein.runtime.files import read_record, write_record
from longrein.runtime.run_folder import RunFolder
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.codec import CorruptWeights
from longrein.weights.local_checkpoint import LocalCheckpoint

FORMAT = 1
SCHEME = "tinker://"
"""A policy whose id starts so is a Tinker client's sampler, and the rest of the id is its folder."""


class WeightStore:
    """A version exists once its JSON record does, and that is written last."""

    def __init__(self, weights_dir: Path, policy: str = DEFAULT_POLICY) -> None:
        self.policy = policy
        self.folder = weights_dir / policy.removeprefix(SCHEME)

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        return cls(run.weights, run.policy_id)

    def numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("[0-9]*.json"))

    def version(self, number: int) -> Version:
        try:
            return read_record(self.record(number), Version, FORMAT)
        except (OSError, msgspec.DecodeError) as error:
            raise CorruptWeights(f"Cannot read {self.record(number)}: {error}.", self.record(number)) from error

    def adapter(self) -> LoRAMetadata | None:
        path = self.folder / "adapter.json"
        try:
            return read_record(path, LoRAMetadata, None) if path.exists() else None
        except msgspec.DecodeError as error:
            raise LongreinError(f"Cannot read {path}: {error}. Restore it from a copy.") from error

    def describe_adapter(self, adapter: LoRAMetadata | None) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "adapter.json").unlink(missing_ok=True)
        if adapter is not None:
            write_record(self.folder / "adapter.json", adapter)

    def delta(self, number: int) -> Path:
        return self._path(number, "delta")

    def snapshot(self, number: int) -> Path:
        return self._path(number, "safetensors")

    def route(self, number: int, held: str | None) -> list[tuple[Version, Path]]:
        """The files, in order, that take a replica with the checksum `held` to a version."""
        files = []
        version = self.version(number)
        while version.checksum != held:
            parent = None if version.parent is None else self.version(version.parent)
            if parent is None or (parent.checksum != held and self.snapshot(version.number).exists()):
                files.append((version, self.snapshot(version.number)))
                break
            files.append((version, self.delta(version.number)))
            version = parent
        return files[::-1]

    def materialise(self, number: int, path: Path, replica: LocalCheckpoint | None = None) -> LocalCheckpoint:
        """Builds a version at `path`, starting from the replica that is already there if that helps."""
        for version, file in self.route(number, replica.checksum if replica else None):
            if not file.exists():
                raise CorruptWeights(f"Version {number} needs {file}, which is missing (see keep_snapshots).", file)
            if replica is not None and file.suffix == ".delta":
                replica.apply(file, version.checksum)
                continue
            try:
                replica = LocalCheckpoint(Path(shutil.copyfile(file, path)))
            except CorruptWeights as error:
                raise CorruptWeights(f"The snapshot {file} is damaged: {error.__cause__}.", file) from error
            if replica.checksum != version.checksum:
                raise CorruptWeights(f"The snapshot {file} is damaged: it has the wrong checksum.", file)
        assert replica is not None
        return replica

    def kept(self) -> set[int]:
        """The versions that can still be rebuilt."""
        kept = set[int]()
        for number in self.numbers():
            if self.snapshot(number).exists() or (self.delta(number).exists() and self.version(number).parent in kept):
                kept.add(number)
        return kept

    def prune(self, snapshots: int, spared: Iterable[int]) -> None:
        """Deletes the files from before the last so many snapshots, but those that `spared` versions rest on."""
        files = [*self.folder.glob("[0-9]*.safetensors"), *self.folder.glob("[0-9]*.delta")]
        whole = sorted(int(path.stem) for path in files if path.suffix == ".safetensors")
        if len(whole) > snapshots:
            needed = {path for number in (*spared, self.numbers()[-1]) for _, path in self.route(number, None)}
            for path in set(files) - needed:
                if int(path.stem) < whole[-snapshots]:
                    path.unlink()

    def record(self, number: int) -> Path:
        return self._path(number, "json")

    def add(self, version: Version) -> None:
        """Records a version whose files are in place."""
        write_record(self.record(version.number), {"format": FORMAT, **msgspec.structs.asdict(version)})

    def _path(self, number: int, suffix: str) -> Path:
        return self.folder / f"{number:06}.{suffix}"
