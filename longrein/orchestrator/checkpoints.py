"""A run's checkpoints: the trainer's state, and what else a resume needs."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from longrein.rollout.task_order import SamplerState
from longrein.runtime import storage
from longrein.runtime.checksums import seal, verify
from longrein.runtime.files import read_record, remove, write_record
from longrein.runtime.moved_paths import Move
from longrein.telemetry.metrics import Metrics, best_step, evaluations
from longrein.types.errors import LongreinError

FORMAT = 1
_FIX = "Move that checkpoint away to resume from the one before, or restore it from a copy."


class Stored(msgspec.Struct, frozen=True):
    """`stored-at.json` in the trainer's folder, in place of files that a cluster has put in its storage."""

    url: str
    owner: str
    """The folder of checkpoints that may delete those. A copy of the run may not."""
    checksums: dict[str, str] = {}

    def download(self, folder: Path) -> None:
        storage.download_folder(self.url, folder)
        verify(folder, self.checksums, _FIX, shown_as=self.url)


class Checkpoint(msgspec.Struct, frozen=True):
    """`state.json`. The defaults are the start of a run."""

    step: int = 0
    version: int = 0
    position: SamplerState = SamplerState()
    metrics: Metrics = {}
    """Of the step. Its line is written only after any evaluation, which an interruption may cut short."""
    format: int = FORMAT
    versions: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
    """Of each of the `[policies]`, in place of `version`."""
    checksums: dict[str, str] = {}
    """Of every other file in the checkpoint, by its path there. Earlier releases wrote none."""

    @classmethod
    def of(cls, step: int, versions: dict[str | None, int], position: SamplerState, metrics: Metrics) -> "Checkpoint":
        named = {name: number for name, number in versions.items() if name}
        return cls(step, versions.get(None, 0), position, metrics, versions=named or msgspec.UNSET)

    def version_of(self, policy: str | None) -> int:
        return self.versions[policy] if policy and self.versions else self.version


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def latest(self) -> tuple[Checkpoint, Path | None]:
        """The newest one, with the trainer's folder in it."""
        if not (saved := self._saved()):
            return Checkpoint(), None
        return _read(saved[-1]), saved[-1] / "trainer"

    def states(self) -> list[Checkpoint]:
        """Those that can be read, oldest first. Damage to one that is not needed stops nothing."""
        states = []
        for folder in self._saved():
            with suppress(LongreinError):
                states.append(_read(folder))
        return states

    def versions(self, policy: str | None) -> dict[int, int]:
        """A policy's version in each checkpoint that has it, by step."""
        having = (state for state in self.states() if policy is None or policy in (state.versions or ()))
        return {state.step: state.version_of(policy) for state in having}

    async def verified(self, checkpoint: Checkpoint) -> Path:
        """Check each of a checkpoint's files against its checksum, and return the trainer's folder in it."""
        folder = self._place(checkpoint.step)
        await asyncio.to_thread(verify, folder, checkpoint.checksums, _FIX)
        return folder / "trainer"

    async def discard_drafts(self) -> None:
        for abandoned in self._folder.glob(".*.partial"):
            await asyncio.to_thread(_delete, abandoned)

    async def begin(self, checkpoint: Checkpoint) -> Path:
        """Gives the folder for the trainer's part. Nothing sees the checkpoint before `commit`."""
        await self.discard_drafts()
        (folder := self._draft(checkpoint.step) / "trainer").mkdir(parents=True)
        return folder

    async def commit(self, checkpoint: Checkpoint) -> Path:
        draft = self._draft(checkpoint.step)
        checksums = await asyncio.to_thread(seal, draft)
        write_record(draft / "state.json", replace(checkpoint, checksums=checksums))
        return draft.rename(self._place(checkpoint.step))

    async def prune(self, keep: int, lines: Sequence[Metrics]) -> None:
        """Keeps the newest, and the one with the best evaluation for each held-out setup that `lines` have had."""
        saved = {int(path.name): path for path in self._saved()}
        setups = {line.get("eval/fingerprint"): line for line in evaluations(lines)}
        best = {best_step(lines, saved, like=line) for line in setups.values()}
        for step in set(list(saved)[:-keep]) - best:
            # Renamed first, so that half a checkpoint never looks like a whole one.
            await asyncio.to_thread(_delete, saved[step].rename(self._draft(step)))

    def _place(self, step: int) -> Path:
        return self._folder / f"{step:06}"

    def _draft(self, step: int) -> Path:
        return self._folder / f".{step:06}.partial"

    def _saved(self) -> list[Path]:
        return sorted((p for p in self._folder.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def _read(folder: Path) -> Checkpoint:
    path = folder / "state.json"
    try:
        return read_record(path, Checkpoint, FORMAT)
    except (OSError, msgspec.DecodeError) as error:
        raise LongreinError(f"Cannot read {path}: {error}. {_FIX}") from error


def point_to(trainer: Path, url: str, checksums: Mapping[str, str] = {}) -> None:
    stored = Stored(storage.without_password(url), str(trainer.parents[1].resolve()), dict(checksums))
    write_record(trainer / "stored-at.json", stored)


def stored_at(trainer: Path) -> Stored | None:
    """Where the files of a trainer's folder are, if they are elsewhere."""
    if not (path := trainer / "stored-at.json").exists():
        return None
    try:
        stored = read_record(path, Stored, None)
    except msgspec.DecodeError as error:
        raise LongreinError(f"Cannot read {path}: {error}. {_FIX}") from error
    url = Move(Path(stored.owner), trainer.parents[1].resolve()).applied(stored.url)
    return replace(stored, url=storage.with_password(url))


def on_this_machine(trainer: Path, scratch: Path) -> Path:
    """Return a trainer's folder as it is, or download its files into `scratch` if they are elsewhere."""
    if (stored := stored_at(trainer)) is None:
        return trainer
    stored.download(scratch)
    return scratch


def _delete(folder: Path) -> None:
    if (stored := stored_at(folder / "trainer")) and stored.owner == str(folder.parent.resolve()):
        storage.delete(stored.url)
    remove(folder)
