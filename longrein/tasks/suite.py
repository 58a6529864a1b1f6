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

_Share = Annotated[float, Field(ge=0, le=1)]
Part = tuple[_Share, _Share]


@dataclasses.dataclass(frozen=True)
class _IdChoice:
    """What `include` and `exclude` come to, once their files are read."""

    include: IdSet | None
    exclude: IdSet
    excluded_by_mix: tuple[IdSet, ...] = ()

    def wants(self, task_id: str) -> bool:
        if self.include is not None and task_id not in self.include:
            return False
        if task_id in self.exclude:
            return False
        if self.excluded_by_mix and any(task_id in ids for ids in self.excluded_by_mix):
            return _is_numbered(task_id)  # A mix leaves those out itself, once it has told them apart.
        return True


class TaskSuite(Plugin):
    entry_points: ClassVar[str] = "longrein.tasks"
    default_kind: ClassVar[str] = "file"

    name: str | None = Field(None, pattern=r"\S")
    """What its figures are reported under. In a mix, the default is its source's name, or else its kind."""
    include: IdEntries = []
    """The ids to take: glob patterns, and "@FILE" for a file with one id on each line."""
    exclude: IdEntries = []
    where: dict[str, Any] = {}
    """Values that a task's metadata must have. A list allows any of its items."""
    part: Part = (0, 1)
    """A range of a hash of the task, so that (0, 0.9) and (0.9, 1) split a source for good."""
    limit: PositiveInt | None = None
    weight: PositiveFloat = 1.0
    """In a mix."""

    @abstractmethod
    def load(self) -> list[Task]:
        """Every task, checked. A bad one raises `LongreinError`, before the run starts."""

    def write_results(self, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
        """Writes what the benchmark's own tools take, given an evaluation's scored episodes of these tasks."""

    def input_files(self) -> list[Path]:
        """The files and folders on this machine that its tasks come from. No sandbox may see them."""
        names = [str(getattr(self, "source", None) or ""), self.kind.rpartition(":")[0]]
        return [Path(name) for name in names if Path(name).is_absolute()]

    def wants(self, task_id: str) -> bool:
        """A suite may ask this first, so that a task which it cannot load can be excluded."""
        return self._ids.wants(task_id)

    def may_match(self, metadata: Mapping[str, Any]) -> bool:
        """Whether `where` allows a task that has this among its metadata."""
        return all(_texts(metadata[key]) & _texts(wanted) for key, wanted in self.where.items() if key in metadata)

    def with_id_prefix(self, prefix: str) -> Self:
        """A copy for a caller that will put `prefix` before its ids, so that its files may list them that way."""
        include = self._ids.include and self._ids.include.under(prefix)
        return self._with_ids(dataclasses.replace(self._ids, include=include, exclude=self._ids.exclude.under(prefix)))

    @cached_property
    def _ids(self) -> _IdChoice:
        return _IdChoice(IdSet.read(self.include) if self.include else None, IdSet.read(self.exclude))

    def _with_ids(self, ids: _IdChoice) -> Self:
        return self.model_copy(update={"_ids": ids})

    def chosen(self) -> list[Task]:
        tasks = [task for task in self.load() if self.wants(task.id)]
        if self.part != (0, 1):
            tasks = [task for task in tasks if self.part[0] <= _share(task) < self.part[1]]
        for key, wanted in self.where.items():
            known = sorted({name for task in tasks for name in task.metadata})
            if tasks and key not in known:
                raise LongreinError(f"`where` has {key!r}, which no task's metadata has. {suggest(key, known)}")
            tasks = [task for task in tasks if _texts(task.metadata.get(key)) & _texts(wanted)]
        if not tasks:
            raise LongreinError(f"No {self.kind} task is left. Check include, exclude, where and part.")
        [(twice, count)] = Counter(task.id for task in tasks).most_common(1)
        if count > 1:
            raise LongreinError(f"Two tasks have the id {twice!r}. Give each its own.")
        tasks = tasks[: self.limit]
        return [named(task, self.name) for task in tasks] if self.name else tasks


class Mix(TaskSuite):
    sources: list[SerializeAsAny[TaskSuite]] = Field(min_length=1)

    limit: None = None
    """It belongs to a source."""

    def load(self) -> list[Task]:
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
        """The source is told what the mix excludes, as it may be unable to load those tasks."""
        source = self.sources[number]
        include = source._ids.include and source._ids.include.under(f"{number + 1}/")
        excluded_by_mix = (*self._ids.excluded_by_mix, self._ids.exclude)
        return source._with_ids(_IdChoice(include, source._ids.exclude, excluded_by_mix)).chosen()

    def _default_names(self) -> list[str]:
        """Sources that would share one get their place in the mix after it."""
        names = [source.name or _default_name(source) for source in self.sources]
        return [f"{name}-{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]

    def input_files(self) -> list[Path]:
        return [path for source in self.sources for path in source.input_files()]

    def write_results(self, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
        sources = {task.id: task.source for task in self.load()}
        for number, source in enumerate(self.sources):
            own = [episode for episode in episodes if sources.get(str(episode.settings.task)) == number]
            source.write_results(own, model, folder / f"source-{number + 1}")


def named(task: Task, name: str) -> Task:
    """The task as part of the source `name`. A name that it has already, such as from its row, is kept after that."""
    return dataclasses.replace(task, source_name=f"{name}/{task.source_name}" if task.source_name else name)


def _default_name(suite: TaskSuite) -> str:
    if source := getattr(suite, "source", None):
        path = Path(str(source))
        return path.stem if path.is_file() else path.name
    return str(getattr(suite, "env", suite.kind)).rpartition(":")[2]


def _is_numbered(task_id: str) -> bool:
    """Whether it is only the task's place, as in `train:12`."""
    return re.fullmatch(r".+:\d+", task_id) is not None


def _share(task: Task) -> float:
    """From 0 to 1. It does not change when other rows come and go."""
    key = repr((task.prompt, sorted(task.files.items()))) if _is_numbered(task.id) else task.id
    return share_of(key)


def share_of(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def _texts(value: Any) -> set[str]:
    """As text, which is all that CSV has."""
    return set(map(str, value if isinstance(value, list) else [value]))
