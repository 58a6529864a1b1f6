"""Taking a run folder: a new one is filled in, and an old one must hold this same run."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from longrein.config.fields import identity_keys
from longrein.models.files import TOOL_USE_TEMPLATE, ModelFiles
from longrein.orchestrator.config import LoopConfig
from longrein.orchestrator.stored_config import changed_settings, store_config
from longrein.runtime.files import atomically, remove
from longrein.runtime.run_folder import Command, RunFolder, RunRecord
from longrein.telemetry.logs import log
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.types.errors import LongreinError


class Claim:
    """A command's hold on a locked run folder.

    In a folder that has work, nothing is written until `confirm`, so a command that is refused changes nothing.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._is_confirmed = not _has_work(run)
        self._writes: list[Callable[[], None]] = []

    def take_model(
        self,
        command: Command,
        name: str,
        files: ModelFiles | None,
        model: ChatModel,
        history: HistoryMode,
        policy: str | None = None,
    ) -> None:
        """Claim the run, or one policy's part of it. Without `files`, it keeps no tokenizer."""
        run = self._run.of(policy)
        template = hashlib.sha256(model.template.source.encode()).hexdigest()[:16]
        if self._take(run, RunRecord(command, name, template, history)) and files:
            with atomically(run.tokenizer) as draft:
                files.copy_without_weights(draft)
                (draft / "chat_template.jinja").write_text(model.template.source)
                remove((draft / TOOL_USE_TEMPLATE).parent)  # That source is all that the run uses.

    def take_policies(self, command: Command, names: Iterable[str], history: HistoryMode) -> None:
        """Claim the folder as a whole, whose record has their names for its model. Each then takes its own part."""
        self._take(self._run, RunRecord(command, ", ".join(sorted(names)), "", history), self._run.path / "policies")

    def take_config(self, config: LoopConfig) -> None:
        identity = identity_keys(config)
        for key, (old, new) in _changes(self._run, config).items():
            if key in identity and not self._run.move().is_same(old, new):
                raise _another_run(self._run, key, old, new)
        self.when_confirmed(partial(keep_config, self._run, config))

    def when_confirmed(self, write: Callable[[], None]) -> None:
        if self._is_confirmed:
            write()
        else:
            self._writes.append(write)

    def confirm(self) -> None:
        """Write what was put off, now that the command can no longer be refused."""
        self._is_confirmed = True
        while self._writes:
            self._writes.pop(0)()

    def _take(self, run: RunFolder, record: RunRecord, *also_ours: Path) -> bool:
        """Return whether the run is new."""
        if not _has_work(run):
            _start(run, record, *also_ours)
            return True
        held, move = run.record(), run.move()
        for field in ("command", "model", "chat_template", "history"):
            if not move.is_same(getattr(held, field), getattr(record, field)):
                key = f"policies.{run.policy}.{field}" if run.policy else field
                raise _another_run(run, key, getattr(held, field), getattr(record, field))
        if move.old != move.new and not run.policy:
            log.info(f"This run was in {move.old}, and goes on in {move.new}.")
        self.when_confirmed(lambda: run.write_record(replace(run.record(), model=record.model)))
        return False


def claim(
    run: RunFolder, command: Command, name: str, files: ModelFiles | None, model: ChatModel, history: HistoryMode
) -> None:
    """Take a folder for a server, which has no config to store."""
    taken = Claim(run)
    taken.take_model(command, name, files, model, history)
    taken.confirm()


def _start(run: RunFolder, record: RunRecord, *also_ours: Path) -> None:
    if not (run.started or run.policy):
        ours = run.config, run.inputs, run.metrics, run.weights, run.checkpoints, run.tokenizer, run.model, run.adapter
        also_ours = run.secrets, *also_ours
        if taken := next((path for path in (*ours, run.trajectories, *also_ours) if path.exists()), None):
            raise LongreinError(
                f"{run.path} is not a run folder, and a run would overwrite its {taken.name}. Choose another."
            )
    for left in (own for own in run.policies().values() if own.policy and not run.policy):  # By a start that failed.
        remove(left.record_file.parent)
    run.write_record(record)


def keep_config(run: RunFolder, config: LoopConfig) -> None:
    for key, (old, new) in _changes(run, config).items():
        log.info(f"{key} has changed." if old == new else f"{key} was {old!r}, and is now {new!r}.")
    store_config(run, config)


def _changes(run: RunFolder, config: LoopConfig) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that a resume changes."""
    changed = changed_settings(run, config) if _has_work(run) and run.config.exists() else {}
    changed.pop("run_dir", None)
    return changed


def _has_work(run: RunFolder) -> bool:
    """A start that failed before any weights or episodes were stored binds the folder to nothing."""
    return run.started and (run.weights.exists() or run.trajectories.exists())


def _another_run(run: RunFolder, key: str, held: Any, given: Any) -> LongreinError:
    fix = "Change that back"
    if key.endswith("chat_template") and (own := run.tokenizer / "chat_template.jinja").exists():
        fix = f"Set {key} to {own}"  # The model's own may have changed.
    return LongreinError(
        f"{run.path} holds another run: its {key} is {held!r}, not {given!r}. {fix} to go on with it, or choose "
        "another run folder."
    )
