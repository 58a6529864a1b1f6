"""A suite of tasks, the keys that choose among them, and mixing several."""

import dataclasses
import hashlib
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, SerializeAsAny

from longrein.config.plugins import Plugin
from longrein.tasks.ids import IdEntries, IdSet
from longrein.tasks.task import Task
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import LongreinError, suggest

_Fraction = Annotated[float, Field(ge=0, le=1)]
HashRange = tuple[_Fraction, _Fraction]
"""A range of `hash_fraction`, which picks a part of a source for good."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _IdChoice:
    """What `include` and `exclude` come to, once their files are read."""

    include: IdSet | None
    exclude: IdSet
    excluded_by_mix: tuple[IdSet, ...] = ()
    """The `exclude` of each mix that the suite is a source of."""

    def wants(self, task_id: str) -> bool:
        if self.include is not None and task_id not in self.include:
            return False
        if task_id in self.exclude:
            return False
        if self.excluded_by_mix and any(task_id in ids for ids in self.excluded_by_mix):
            return _is_numbered(task_id)  # A mix leaves those out itself, once it has told them apart.
        return True


class TaskSuite(Plugin):
    """A source of tasks, such as a file of rows or a benchmark.

    A subclass defines `load`, and its fields are the keys of its table. The keys that every suite has then choose among
    the loaded tasks, in this order: `include` and `exclude`, `part`, `where` and `limit`.
    """

    entry_points: ClassVar[str] = "longrein.tasks"
    default_kind: ClassVar[str] = "file"

    name: str | None = Field(None, pattern=r"\S")
    """The name under which its figures are reported. In a mix, the default is its source's name, or else its kind."""
    include: IdEntries = []
    """The ids to take: glob patterns, and "@FILE" for a file with one id on each line. By default, all."""
    exclude: IdEntries = []
    """The ids to leave out, in the same forms as `include`."""
    where: dict[str, Any] = {}
    """Values that a task's metadata must have. With a list on either side, one item in common is enough."""
    part: HashRange = (0, 1)
    """The range of a hash of the task to take, so that [0, 0.9] and [0.9, 1] split a source the same way each time."""
    limit: PositiveInt | None = None
    """The most tasks to take, from the start of what the other keys leave."""
    weight: PositiveFloat = 1.0
    """How often it is drawn from in a mix, against the other sources and whatever its size."""

    @abstractmethod
    def load(self) -> list[Task]:
        """Return every task. Raise `LongreinError` for a bad one, so that it is found before the run starts."""

    def write_results(self, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
        """Write what the benchmark's own tools take, given an evaluation's scored episodes of these tasks."""

    def input_files(self) -> list[Path]:
        """Return the files and folders on this machine that its tasks come from. No sandbox may see them."""
        names = [str(getattr(self, "source", None) or ""), self.kind.rpartition(":")[0]]
        return [Path(name) for name in names if Path(name).is_absolute()]

    def wants(self, task_id: str) -> bool:
        """Return whether `include` and `exclude` allow an id.

        `load` may ask first, to skip a task that it cannot load.
        """
        return self._ids.wants(task_id)

    def may_match(self, metadata: Mapping[str, Any]) -> bool:
        """Return whether `where` allows a task that has this among its metadata."""
        return all(_texts(metadata[key]) & _texts(wanted) for key, wanted in self.where.items() if key in metadata)

    def with_id_prefix(self, prefix: str) -> Self:
        """Return a copy for a caller that will put `prefix` before its ids, so that its files may list them so."""
        include = self._ids.include and self._ids.include.under(prefix)
        return self._with_ids(dataclasses.replace(self._ids, include=include, exclude=self._ids.exclude.under(prefix)))

    @cached_property
    def _ids(self) -> _IdChoice:
        include = IdSet.read(self.include) if self.include else None
        return _IdChoice(include=include, exclude=IdSet.read(self.exclude))

    def _with_ids(self, ids: _IdChoice) -> Self:
        return self.model_copy(update={"_ids": ids})

    def chosen(self) -> list[Task]:
        """Load the tasks, and return those that the suite's keys choose."""
        tasks = [task for task in self.load() if self.wants(task.id)]
        if self.part != (0, 1):
            tasks = [task for task in tasks if self.part[0] <= _hash_of(task) < self.part[1]]
        for key, wanted in self.where.items():
            known = sorted({name for task in tasks for name in task.metadata})
            if tasks and key not in known:
                raise LongreinError(f"`where` has {key!r}, which no task's metadata has. {suggest(key, known)}")
            tasks = [task for task in tasks if _texts(task.metadata.get(key)) & _texts(wanted)]
        if not tasks:
            raise LongreinError(f"No {self.kind} task is left. Check include, exclude, where and part.")
        [(commonest_id, count)] = Counter(task.id for task in tasks).most_common(1)
        if count > 1:
            raise LongreinError(f"Two tasks have the id {commonest_id!r}. Give each its own.")
        tasks = tasks[: self.limit]
        return [named(task, self.name) for task in tasks] if self.name else tasks


class Mix(TaskSuite):
    """Tasks from several suites, which are drawn by their weights."""

    sources: list[SerializeAsAny[TaskSuite]] = Field(min_length=1)
    """The suites to mix. Each is a table with the same keys as `[tasks]`."""

    limit: None = None
    """A mix takes no limit. Give one to each of its sources."""

    def load(self) -> list[Task]:
        """Load the tasks of every source."""
        by_source = [self._choose_from(number) for number in range(len(self.sources))]
        counts = Counter(task.id for tasks in by_source for task in tasks)
        default_names = self._default_names()
        mixed = []
        for number, source in enumerate(self.sources):
            excluded = self._ids.exclude.listed | source._ids.exclude.listed
            for task in by_source[number]:
                prefixed = f"{number + 1}/{task.id}"
                if prefixed in excluded:
                    continue
                mixed.append(
                    dataclasses.replace(
                        task,
                        id=prefixed if counts[task.id] > 1 and _is_numbered(task.id) else task.id,
                        source=number,
                        weight=source.weight,
                        source_name=task.source_name or default_names[number],
                    )
                )
        return mixed

    def _choose_from(self, number: int) -> list[Task]:
        """Return one source's tasks. The source is told what the mix excludes, as it may be unable to load those."""
        source = self.sources[number]
        include = source._ids.include and source._ids.include.under(f"{number + 1}/")
        excluded_by_mix = (*self._ids.excluded_by_mix, self._ids.exclude)
        ids = _IdChoice(include=include, exclude=source._ids.exclude, excluded_by_mix=excluded_by_mix)
        return source._with_ids(ids).chosen()

    def _default_names(self) -> list[str]:
        """Return a name for each source. Sources that would share one get their place in the mix after it."""
        names = [source.name or _default_name(source) for source in self.sources]
        return [f"{name}-{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]

    def input_files(self) -> list[Path]:
        """Return the files of every source."""
        return [path for source in self.sources for path in source.input_files()]

    def write_results(self, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
        """Let each source write the results of its own episodes."""
        sources = {task.id: task.source for task in self.load()}
        for number, source in enumerate(self.sources):
            source_episodes = [episode for episode in episodes if sources.get(str(episode.settings.task)) == number]
            source.write_results(source_episodes, model, folder / f"source-{number + 1}")


def named(task: Task, name: str) -> Task:
    """Return the task as part of the source `name`. A name that it has already, as from its row, is kept after that."""
    return dataclasses.replace(task, source_name=f"{name}/{task.source_name}" if task.source_name else name)


def _default_name(suite: TaskSuite) -> str:
    """Name a suite after its `source` or its `env`, which are keys that a user's own suite may have too."""
    source = getattr(suite, "source", None)
    if source:
        path = Path(str(source))
        return path.stem if path.is_file() else path.name
    return str(getattr(suite, "env", suite.kind)).rpartition(":")[2]


def _is_numbered(task_id: str) -> bool:
    """Return whether an id is only the task's place in its source, as in `train:12`."""
    return re.fullmatch(r".+:\d+", task_id) is not None


def _hash_of(task: Task) -> float:
    """Return the number from 0 to 1 that `part` looks at. It does not change when other rows come and go."""
    key = repr((task.prompt, sorted(task.files.items()))) if _is_numbered(task.id) else task.id
    return hash_fraction(key)


def hash_fraction(key: str) -> float:
    """Hash a text to a number from 0 to 1, which is the same in every process and release."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def _texts(value: Any) -> set[str]:
    """Return a value, or a list's items, as text, which is all that CSV has."""
    return set(map(str, value if isinstance(value, list) else [value]))
