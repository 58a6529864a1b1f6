"""`inputs.json`: what a run's scores depend on, so that a later command can tell what has changed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import xxhash

from longrein.config.base import Mark, flat
from longrein.config.fields import keys_marked
from longrein.config.plugins import find
from longrein.config.redaction import redacted
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.inputs.digests import Digester, digest_of_texts
from longrein.orchestrator.inputs.imports import dependencies
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from longrein.orchestrator.stored_config import digest, salt_of
from longrein.orchestrator.task_sets import held_out_suites, suites_of
from longrein.rollout.config import EvalOverrides, RolloutConfig
from longrein.runtime.files import read_record, write_record
from longrein.runtime.moved_paths import host_paths
from longrein.runtime.run_folder import RunFolder
from longrein.tasks.suite import Mix, TaskSuite
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import MetricsFile, evaluations
from longrein.types.errors import LongreinError

FORMAT = 1
_TRAINING_SAMPLE = 10_000
"""How many training tasks are read whole. To read all of a million would take as long as loading them."""
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken")
_NAMED = 5
"""How many ids or files a message lists."""


class TaskInputs(msgspec.Struct, frozen=True, kw_only=True):
    """The digests of one set of tasks, and of the files that they depend on."""

    count: int = 0
    digest: str = ""
    by_id: dict[str, str] = {}
    """Each task's digest. Only held-out tasks have these."""
    data_files: dict[str, str] = {}
    """The digests of the files that they were read from."""
    code: dict[str, str] = {}
    """The digests of their verifiers' and environments' code, and of what that depends on, by path."""


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `inputs.json`: digests of everything that a run's scores depend on."""

    training: TaskInputs = TaskInputs()
    held_out: TaskInputs = TaskInputs()
    harness: dict[str, str] = {}
    """The digests of the harness's files, by path."""
    settings: dict[str, str] = {}
    """The digests of the settings that bear on a held-out score, by key."""
    model: dict[str, str] = {}
    """The digests of the model's files, by path. Only `longrein eval` has these."""
    format: int = FORMAT

    @property
    def fingerprint(self) -> int:
        """A number that evaluations share if they can be compared. It covers all but the model, and fits in JSON."""
        code = sorted(map(_by_name, self.held_out.code.items()))
        harness = sorted(map(_by_name, self.harness.items()))
        parts = (self.held_out.digest, code, harness, self.settings)
        return int(digest_of_texts([msgspec.json.encode(parts, order="sorted").decode()])[:12], 16)


def inputs_of(
    config: RunConfig, training: Sequence[Task], held_out: Sequence[Task], models: Sequence[ResolvedPolicy] = ()
) -> Inputs:
    """Compute the digests of a run's tasks, code and settings, and of the weights of `models`."""
    digester = Digester(host_paths(config.as_table()))
    return Inputs(
        training=_training_inputs(digester, training, config.tasks) if config.tasks else TaskInputs(),
        held_out=_held_out_inputs(digester, held_out, list(held_out_suites(config).values())),
        harness=_harness_files(config),
        settings={key: digester.digest(value) for key, value in _scoring_settings(config)},
        model={str(path): digester.path_digest(path) for policy in models for path in _model_files(policy)},
    )


def inputs_of_rows(training: Mapping[str, Sequence[object]], held_out: Mapping[str, Sequence[object]]) -> Inputs:
    """Compute the digests for fine-tuning or reward modeling, given each source's examples by its name."""

    def row_inputs(sources: Mapping[str, Sequence[object]]) -> TaskInputs:
        digests = {
            name: digest_of_texts(xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(row)) for row in rows)
            for name, rows in sources.items()
        }
        count = sum(map(len, sources.values()))
        return TaskInputs(count=count, digest=digest_of_texts(sorted(digests.values())), data_files=digests)

    return Inputs(training=row_inputs(training), held_out=row_inputs(held_out))


def read_inputs(run: RunFolder) -> Inputs | None:
    """Read a run's `inputs.json`. Returns None for a run from before that was written."""
    if not run.inputs.exists():
        return None
    try:
        return read_record(run.inputs, Inputs, FORMAT)
    except (OSError, msgspec.DecodeError) as error:
        raise LongreinError(f"Cannot read {run.inputs}: {error}. Delete it to go on without it.") from error


def keep_inputs(run: RunFolder, inputs: Inputs) -> None:
    """Write a run's `inputs.json`."""
    write_record(run.inputs, inputs, private=True)


def warn_of_changes(run: RunFolder, inputs: Inputs) -> None:
    """Log how a resumed run's inputs differ from those of the last time."""
    lines = MetricsFile(run.metrics).read()
    old = read_inputs(run) if lines else None
    if old:
        for change in changes(old, inputs):
            log.warning(change)
    evaluated = evaluations(lines)
    if inputs.held_out.count and evaluated and evaluated[-1].get("eval/fingerprint") != inputs.fingerprint:
        reason = "other" if "eval/fingerprint" in evaluated[-1] else "unrecorded"
        log.warning(
            f"The evaluation at step {evaluated[-1]['step']} had {reason} tasks, code or settings, so later ones are "
            "not compared with it."
        )


def changes(old: Inputs, new: Inputs) -> list[str]:
    """Return a sentence for each thing that differs between two records."""
    sentences = []
    for which, before, now in (("training", old.training, new.training), ("held-out", old.held_out, new.held_out)):
        if before.digest != now.digest:
            files = _differing(before.data_files, now.data_files)
            place = f" in {_listed(files)}" if files else ""
            sentences.append(f"The {which} tasks{place} have changed: {_task_changes(before, now)}.")
        code_files = _differing(before.code, now.code)
        if before.count and now.count and code_files:
            sentences.append(f"The code that scores the {which} tasks has changed: {_listed(code_files)}.")
    other_changes = {
        "The harness's files have changed": _differing(old.harness, new.harness),
        "Settings that bear on the scores have changed": _differing(old.settings, new.settings),
        "The model has changed": _differing(old.model, new.model),
    }
    sentences += [f"{what}: {_listed(names)}." for what, names in other_changes.items() if names]
    return sentences


def _task_changes(old: TaskInputs, new: TaskInputs) -> str:
    ids = {
        "edited": [task_id for task_id, digest in new.by_id.items() if old.by_id.get(task_id, digest) != digest],
        "added": [task_id for task_id in new.by_id if task_id not in old.by_id],
        "removed": [task_id for task_id in old.by_id if task_id not in new.by_id],
    }
    parts = [f"{len(named):,} {how} ({_listed(named)})" for how, named in ids.items() if named]
    if not parts and old.count == new.count:
        return "some were edited or replaced"
    return ", ".join(parts) or f"there were {old.count:,}, and there are {new.count:,}"


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the files or settings that were edited, added or removed. A file that has only moved is none of these."""
    before = set(map(_by_name, old.items()))
    now = set(map(_by_name, new.items()))
    changed = [key for key, digest in new.items() if _by_name((key, digest)) not in before]
    names = {Path(key).name for key in changed}
    removed = [key for key, digest in old.items() if _by_name((key, digest)) not in now and Path(key).name not in names]
    return sorted(changed + removed)


def _by_name(item: tuple[str, str]) -> tuple[str, str]:
    """Strip the folders from a path that is paired with its digest, since they change when a project moves."""
    path, digest = item
    return Path(path).name, digest


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _training_inputs(digester: Digester, tasks: Sequence[Task], suite: TaskSuite) -> TaskInputs:
    """Digest the training tasks. Of a large set, it reads every id, prompt and data file, and a sample of the rest."""
    sample = tasks[:: 1 + (len(tasks) - 1) // _TRAINING_SAMPLE]
    data_files = _data_files(digester, [suite])
    parts = [digester.digest(_content(task)) for task in sample]
    if len(sample) < len(tasks):
        parts += data_files.values()
        parts.append(digest_of_texts(text for task in tasks for text in (task.id, task.prompt)))
    code = _take_code(digester, [suite])
    return TaskInputs(count=len(tasks), digest=digest_of_texts(parts), data_files=data_files, code=code)


def _held_out_inputs(digester: Digester, tasks: Sequence[Task], suites: Sequence[TaskSuite]) -> TaskInputs:
    by_id = {task.id: digester.digest(_content(task)) for task in tasks}
    return TaskInputs(
        count=len(tasks),
        digest=digest_of_texts(sorted(by_id.values())),
        by_id=by_id,
        data_files=_data_files(digester, suites),
        code=_take_code(digester, suites),
    )


def _content(task: Task) -> dict[str, object]:
    """Return the fields of a task that bear on its score, which its place in a mix and its source's name do not."""
    return {name: value for name, value in vars(task).items() if name not in ("source", "weight", "source_name")}


def _data_files(digester: Digester, suites: Sequence[TaskSuite]) -> dict[str, str]:
    files = [path for suite in suites for path in suite.input_files() if path.is_file() and path.suffix != ".py"]
    return {str(path): digester.path_digest(path) for path in files}


def _take_code(digester: Digester, suites: Sequence[TaskSuite]) -> dict[str, str]:
    """Digest the code that the digester has met since the last call, and what the suites may read as they score."""
    paths = [path for suite in _sources(suites) for path in _read_while_scoring(suite)]
    code_files = digester.take_code_files() | {path for path in paths if path.suffix == ".py"}
    code = {str(path): digester.code_digest(path) for path in dependencies(code_files)}
    return code | {str(path): digester.path_digest(path) for path in paths}


def _read_while_scoring(suite: TaskSuite) -> list[Path]:
    """Return a suite's files that may be read after loading.

    The tasks of a built-in suite hold all that they need of its `source`. Those of a user's own may not.
    """
    if not type(suite).__module__.startswith("longrein."):
        return suite.input_files()
    source = Path(getattr(suite, "source", None) or "")
    return [path for path in suite.input_files() if path != source]


def _sources(suites: Sequence[TaskSuite]) -> Iterator[TaskSuite]:
    for suite in suites:
        if isinstance(suite, Mix):
            yield from _sources(suite.sources)
        else:
            yield suite


def _harness_files(config: RunConfig) -> dict[str, str]:
    harness = config.harness
    if harness is None:
        return {}
    digester = Digester()
    files = {harness.kind: digester.digest(find(harness.entry_points, harness.kind))}
    files |= {str(path): digester.code_digest(path) for path in dependencies(digester.take_code_files())}
    hidden = {*config.private_files, *(path for suite in suites_of(config) for path in suite.input_files())}
    copied = [path for path in harness.input_files() if path not in hidden]
    return files | {str(path): digester.path_digest(path) for path in copied}


def _scoring_settings(config: RunConfig) -> Iterator[tuple[str, object]]:
    """Yield each setting that bears on a held-out score, with its key.

    Defaults are left out, so that a setting which a later release adds changes nothing.
    """
    sets = config.eval.sets_by_name if config.eval else {}
    # The settings of `[rollout]` that bear on an evaluation are those for which it can have values of its own.
    limits = RolloutConfig.model_fields.keys() & EvalOverrides.model_fields.keys()
    if sets:  # Training may change a limit that no set takes from it.
        limits = {key for key in limits if any(getattr(settings, key) is None for settings in sets.values())}
    table = {
        "harness": config.harness.model_dump(mode="json", exclude_defaults=True) if config.harness else {},
        "sandbox": config.sandbox.model_dump(mode="json", exclude_defaults=True),
        "rollout": config.rollout.model_dump(exclude_defaults=True, include=limits),
    }
    stored = redacted(config)
    without_keys = dict(flat(stored.table))
    neutral = keys_marked(config, Mark.SCORE_NEUTRAL)
    for key, value in flat(table):
        if key in neutral:
            continue
        if key in stored.uncertain:  # Unlike a new key, a new value of it may well change a score.
            yield key, digest(stored.removed[key], salt_of(RunFolder(config.run_dir)))
        else:
            yield key, without_keys[key] if key in stored.removed else value
    for policy_name, policy in config.policies_by_id.items():
        owner = f"policies.{policy_name}." if config.policies else ""
        yield from flat(policy.chat_template_kwargs, f"{owner}chat_template_kwargs.")
    for name, settings in sets.items():
        prefix = f"eval.sets.{name}" if name else "eval"
        yield f"{prefix}.temperature", settings.temperature
        yield f"{prefix}.pass_mark", settings.pass_mark
        yield from flat(settings.overrides.model_dump(exclude_none=True), f"{prefix}.")


def _model_files(policy: ResolvedPolicy) -> list[Path]:
    if policy.files is None:
        return []
    folders = filter(None, [policy.files.folder, policy.config.adapter])
    files = [path for folder in folders for path in sorted(folder.iterdir()) if path.suffix in _MODEL_SUFFIXES]
    return [*files, *filter(None, [policy.config.chat_template])]
