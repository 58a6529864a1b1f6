"""Taking a run folder for a command: a new folder is filled in, and one with work in it must hold this same run."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from longrein.config.fields import identity_keys
from longrein.models.files import TOOL_USE_TEMPLATE, ModelFiles
from longrein.orchestrator.config import LoopConfig
from longrein.orchestrator.inputs.record import Inputs, keep_inputs
from longrein.orchestrator.stored_config import changed_settings, store_config
from longrein.runtime.files import atomically, remove
from longrein.runtime.run_folder import PolicyFolder, RunCommand, RunFolder, RunRecord
from longrein.telemetry.logs import log
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, PolicyId

PendingWrite = Callable[[], None]
"""A change to the run folder that waits until the command can no longer be refused."""


@dataclass(frozen=True, kw_only=True)
class PolicyManifest:
    """The model behind one policy."""

    id: PolicyId = DEFAULT_POLICY
    model_name: str
    """Its hub name or folder."""
    files: ModelFiles | None
    """The files whose tokenizer the run keeps a copy of, or None for a hosted model."""
    model: ChatModel | None


@dataclass(frozen=True, kw_only=True)
class RunManifest:
    """What a command wants its run folder to hold."""

    command: RunCommand
    policies: Sequence[PolicyManifest]
    names_policies: bool = False
    """True if the policies come from a `[policies]` table, and so are stored under their names."""
    history: HistoryMode = "sent"
    config: LoopConfig | None = None
    """None for a server, which has flags in place of a config."""
    inputs: Inputs | None = None
    """Digests of the tasks, code and data, by which a later command notices that they have changed."""
    steps: int | None = None
    """None for a command that does not train."""

    @classmethod
    def for_server(
        cls, command: RunCommand, model_name: str, files: ModelFiles, model: ChatModel, history: HistoryMode
    ) -> Self:
        """Describe a command that serves one model and stores no config."""
        policy = PolicyManifest(model_name=model_name, files=files, model=model)
        return cls(command=command, policies=[policy], history=history)


def init_or_resume(run: RunFolder, manifest: RunManifest) -> list[PendingWrite]:
    """Fill in a locked folder that has no work yet, or else check that it holds the run that the manifest describes.

    In a folder with work, nothing is written: the changes are returned, for the caller to make once the command can no
    longer be refused. So a refused command changes no file.
    """
    writes: list[PendingWrite] = []
    if manifest.config is not None:
        writes.append(partial(keep_config, run, manifest.config))
    if manifest.inputs is not None:
        writes.append(partial(keep_inputs, run, manifest.inputs))
    if not _has_work(run):
        _init(run, manifest)
        for write in writes:
            write()
        return []
    record_writes = _check_records(run, manifest)
    if manifest.config is not None:
        _check_config(run, manifest.config)
    return record_writes + writes


def keep_config(run: RunFolder, config: LoopConfig) -> None:
    """Store the config, and log each setting that it changes."""
    for key, (old, new) in _changes(run, config).items():
        if old == new:  # They differ only in a key, which is not shown.
            log.info(f"{key} has changed.")
        else:
            log.info(f"{key} was {old!r}, and is now {new!r}.")
    store_config(run, config)


def _has_work(run: RunFolder) -> bool:
    """Return whether the folder has weights or episodes. A start that failed before those binds it to nothing."""
    return run.started and (run.weights.exists() or run.trajectories.exists())


def _records(run: RunFolder, manifest: RunManifest) -> list[tuple[RunFolder | PolicyFolder, RunRecord]]:
    """List the records that describe the run, each with its folder. The one for `run.json` comes first."""
    records: list[tuple[RunFolder | PolicyFolder, RunRecord]] = []
    if manifest.names_policies:
        names = ", ".join(sorted(policy.id for policy in manifest.policies))
        record = RunRecord(command=manifest.command, model=names, chat_template="", history=manifest.history)
        records.append((run, record))
    for policy in manifest.policies:
        record = RunRecord(
            command=manifest.command,
            model=policy.model_name,
            chat_template=_template_digest(policy.model),
            history=manifest.history,
        )
        records.append((PolicyFolder(run=run, id=policy.id, named=manifest.names_policies), record))
    return records


def _template_digest(model: ChatModel | None) -> str:
    if model is None:
        return ""
    return hashlib.sha256(model.template.source.encode()).hexdigest()[:16]


def _init(run: RunFolder, manifest: RunManifest) -> None:
    if not run.started:
        _refuse_to_overwrite(run, manifest)
    for policy_folder in run.policies().values():
        if policy_folder.named:  # A start that failed has left it.
            remove(policy_folder.path)
    for folder, record in _records(run, manifest):
        folder.write_record(record)
    for policy in manifest.policies:
        if policy.files is not None and policy.model is not None:
            with atomically(run.policy(policy.id).tokenizer) as draft:
                policy.files.copy_without_weights(draft)
                (draft / "chat_template.jinja").write_text(policy.model.template.source)
                remove((draft / TOOL_USE_TEMPLATE).parent)  # That source is all that the run uses.


def _refuse_to_overwrite(run: RunFolder, manifest: RunManifest) -> None:
    policy = PolicyFolder(run=run, id=DEFAULT_POLICY, named=False)
    paths = [run.config, run.inputs, run.metrics, run.weights, run.checkpoints]
    paths += [policy.tokenizer, policy.model, policy.adapter, run.trajectories, run.secrets]
    if manifest.names_policies:
        paths.append(run.named_policies)
    for path in paths:
        if path.exists():
            raise LongreinError(
                f"{run.path} is not a run folder, and a run would overwrite its {path.name}. Choose another."
            )


def _check_records(run: RunFolder, manifest: RunManifest) -> list[PendingWrite]:
    """Refuse another command, model, template or history mode. Return the writes that note a model's new place."""
    writes: list[PendingWrite] = []
    for folder, record in _records(run, manifest):
        stored = folder.record()
        move = folder.move()
        for field in ("command", "model", "chat_template", "history"):
            old = getattr(stored, field)
            new = getattr(record, field)
            if field == "chat_template" and not new:
                continue  # A hosted model has no template, whatever digest its record holds.
            if not move.is_same(old, new):
                raise _another_record(run, folder, field, old, new)
        writes.append(partial(_note_model, folder, record.model))
    move = run.move()
    if move.old != move.new:
        log.info(f"This run was in {move.old}, and goes on in {move.new}.")
    return writes


def _note_model(folder: RunFolder | PolicyFolder, model_name: str) -> None:
    folder.write_record(replace(folder.record(), model=model_name))


def _check_config(run: RunFolder, config: LoopConfig) -> None:
    identity = identity_keys(config)
    for key, (old, new) in _changes(run, config).items():
        if key in identity and not run.move().is_same(old, new):
            raise _another_run(run, key, old, new)


def _changes(run: RunFolder, config: LoopConfig) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each setting that a resume changes."""
    if not _has_work(run) or not run.config.exists():
        return {}
    changed = changed_settings(run, config)
    changed.pop("run_dir", None)
    return changed


def _another_record(run: RunFolder, folder: RunFolder | PolicyFolder, field: str, old: str, new: str) -> LongreinError:
    if isinstance(folder, RunFolder):
        return _another_run(run, field, old, new)
    key = folder.config_prefix + field
    stored_template = folder.tokenizer / "chat_template.jinja"
    if field == "chat_template" and stored_template.exists():  # The model's own may have changed.
        return _another_run(run, key, old, new, fix=f"Set {key} to {stored_template}")
    return _another_run(run, key, old, new)


def _another_run(run: RunFolder, key: str, old: Any, new: Any, fix: str = "Change that back") -> LongreinError:
    return LongreinError(
        f"{run.path} holds another run: its {key} is {old!r}, not {new!r}. {fix} to go on with it, or choose "
        "another run folder."
    )
