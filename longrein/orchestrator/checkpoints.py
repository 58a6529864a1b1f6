"""A run's checkpoints: the trainers' state, and what else a resume needs."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from longrein.rollout.task_order import SamplerState
from longrein.runtime import storage
from longrein.runtime.checksums import seal, verify
from longrein.runtime.files import read_record, remove, write_record
from longrein.runtime.moved_paths import Move
from longrein.runtime.remote_folder import RemoteFolder
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.metrics import Metrics, best_step, evaluations
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, PolicyId

FORMAT = 1
_FIX = "Move that checkpoint away to resume from the one before, or restore it from a copy."


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Where a run stood at the end of a step. The defaults are the start of a run."""

    step: int = 0
    versions: Mapping[PolicyId, int] = field(default_factory=dict)
    """The weight version of each policy that is trained."""
    sampler_state: SamplerState = field(default_factory=SamplerState)
    """The place in the tasks, rows or rewards."""
    metrics: Metrics = field(default_factory=dict)
    """The step's metrics. Its line is written only after any evaluation, which an interruption may cut short."""
    checksums: Mapping[str, str] = field(default_factory=dict)
    """The checksum of every other file in the checkpoint, by its path there. Earlier releases wrote none."""

    def version_of(self, policy_id: PolicyId) -> int:
        """Return a policy's weight version. At the start of a run it is 0, the model as it was given."""
        return self.versions.get(policy_id, 0)


class _StateFile(msgspec.Struct, frozen=True, kw_only=True):
    """A `Checkpoint` as `state.json` spells it: with `versions` if the run names its policies, else with `version`."""

    step: int = 0
    version: int = 0
    position: SamplerState = SamplerState()
    metrics: Metrics = {}
    format: int = FORMAT
    versions: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
    checksums: dict[str, str] = {}


class Checkpoints:
    """A run's `checkpoints/` folder.

    A checkpoint is written as a hidden draft (`begin`), and gets its step's number as its name only when it is whole
    (`commit`). So a crash never leaves half of one that looks whole.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, oldest first."""
        return self._run.checkpoint_steps()

    def latest(self) -> Checkpoint:
        """Read the newest checkpoint, or return the start of a run if there is none."""
        steps = self.steps()
        return self._read(steps[-1]) if steps else Checkpoint()

    def readable(self) -> list[Checkpoint]:
        """Read those that can be read, oldest first, so that damage to one that is not needed stops nothing."""
        checkpoints = []
        for step in self.steps():
            with suppress(LongreinError):
                checkpoints.append(self._read(step))
        return checkpoints

    def versions(self, policy_id: PolicyId) -> dict[int, int]:
        """Return a policy's version in each checkpoint that has the policy, by step."""
        return {saved.step: saved.versions[policy_id] for saved in self.readable() if policy_id in saved.versions}

    async def verify(self, checkpoint: Checkpoint) -> Path:
        """Check each of a checkpoint's files against its checksum, and return the trainers' folder in it."""
        folder = self._folder(checkpoint.step)
        await asyncio.to_thread(verify, folder, checkpoint.checksums, _FIX)
        return folder / "trainer"

    async def discard_drafts(self) -> None:
        """Delete the checkpoints that were begun and never committed."""
        for draft in self._run.checkpoints.glob(".*.partial"):
            await asyncio.to_thread(_delete, draft)

    async def begin(self, checkpoint: Checkpoint) -> Path:
        """Make a draft, and return the folder in it for the trainers' state."""
        await self.discard_drafts()
        trainer_folder = self._draft(checkpoint.step) / "trainer"
        trainer_folder.mkdir(parents=True)
        return trainer_folder

    async def commit(self, checkpoint: Checkpoint) -> Path:
        """Turn the draft into a checkpoint, once the trainers have written their state, and return its folder."""
        draft = self._draft(checkpoint.step)
        state = _StateFile(
            step=checkpoint.step,
            position=checkpoint.sampler_state,
            metrics=checkpoint.metrics,
            checksums=await asyncio.to_thread(seal, draft),
        )
        if self._run.names_policies:
            state = replace(state, versions=dict(checkpoint.versions))
        else:
            state = replace(state, version=checkpoint.version_of(DEFAULT_POLICY))
        write_record(draft / "state.json", state)
        return draft.rename(self._folder(checkpoint.step))

    async def prune(self, keep: int, lines: Sequence[Metrics]) -> None:
        """Delete all but the newest `keep`, and the best one for each held-out setup that `lines` have had."""
        steps = self.steps()
        line_by_setup = {line.get("eval/fingerprint"): line for line in evaluations(lines)}
        best_steps = {best_step(lines, steps, like=line) for line in line_by_setup.values()}
        for step in steps[:-keep]:
            if step not in best_steps:
                # Renamed first, so that half a checkpoint never looks like a whole one.
                draft = self._folder(step).rename(self._draft(step))
                await asyncio.to_thread(_delete, draft)

    def _folder(self, step: int) -> Path:
        return self._run.checkpoints / f"{step:06}"

    def _draft(self, step: int) -> Path:
        return self._run.checkpoints / f".{step:06}.partial"

    def _read(self, step: int) -> Checkpoint:
        path = self._folder(step) / "state.json"
        try:
            state = read_record(path, _StateFile, FORMAT)
        except (OSError, msgspec.DecodeError) as error:
            raise LongreinError(f"Cannot read {path}: {error}. {_FIX}") from error
        return Checkpoint(
            step=state.step,
            versions=state.versions or {DEFAULT_POLICY: state.version},
            sampler_state=state.position,
            metrics=state.metrics,
            checksums=state.checksums,
        )


class RemoteCheckpoint(msgspec.Struct, frozen=True):
    """The contents of `stored-at.json`, which stands in a trainer's folder for files in a cluster's storage."""

    url: str
    owner: str
    """The folder of checkpoints that may delete those files. A copy of the run may not."""
    checksums: dict[str, str] = {}

    @property
    def files(self) -> RemoteFolder:
        """The files that it stands for."""
        return RemoteFolder(url=self.url, checksums=self.checksums, fix=_FIX)


def point_to(trainer_folder: Path, url: str, checksums: Mapping[str, str] = {}) -> None:
    """Record that the files of a trainer's folder are in a cluster's storage."""
    remote = RemoteCheckpoint(storage.without_password(url), str(_checkpoints_of(trainer_folder)), dict(checksums))
    write_record(trainer_folder / "stored-at.json", remote)


def stored_at(trainer_folder: Path) -> RemoteCheckpoint | None:
    """Return where the files of a trainer's folder are, or None if they are in it."""
    path = trainer_folder / "stored-at.json"
    if not path.exists():
        return None
    try:
        remote = read_record(path, RemoteCheckpoint, None)
    except msgspec.DecodeError as error:
        raise LongreinError(f"Cannot read {path}: {error}. {_FIX}") from error
    url = Move(Path(remote.owner), _checkpoints_of(trainer_folder)).applied(remote.url)
    return replace(remote, url=storage.with_password(url))


def on_this_machine(trainer_folder: Path, scratch: Path) -> Path:
    """Return a trainer's folder as it is, or download its files into `scratch` if they are elsewhere."""
    remote = stored_at(trainer_folder)
    if remote is None:
        return trainer_folder
    remote.files.download(scratch)
    return scratch


def _checkpoints_of(trainer_folder: Path) -> Path:
    """Return the run's folder of checkpoints, given `STEP/trainer` in it or a named policy's `STEP/trainer/NAME`."""
    is_named_policy = trainer_folder.parent.name == "trainer"
    return trainer_folder.parents[2 if is_named_policy else 1].resolve()


def _delete(checkpoint_folder: Path) -> None:
    for pointer in checkpoint_folder.glob("trainer/**/stored-at.json"):
        remote = stored_at(pointer.parent)
        if remote is not None and remote.owner == str(checkpoint_folder.parent.resolve()):
            storage.delete(remote.url)
    remove(checkpoint_folder)
