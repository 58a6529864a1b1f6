"""Suites of text environments: your own, skyrl-gym's, and OpenEnv servers."""

import functools
import importlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, ValidationInfo, field_validator, model_validator

from longrein.config.base import MayHoldKeys, NamesFile
from longrein.config.plugins import anchored, load_attribute
from longrein.data.columns import text_or_messages, typed
from longrein.data.rows import Row, Source, load_rows
from longrein.tasks.envs.openenv import OpenEnvSession, action_schema
from longrein.tasks.envs.skyrl import SkyrlEnv, check_registered
from longrein.tasks.prompts import checked_messages
from longrein.tasks.suite import TaskSuite
from longrein.tasks.task import Task
from longrein.types.errors import LongreinError


class _RowsOrSeeds(TaskSuite):
    """A suite whose tasks are the keyword arguments of an environment, from rows or from a range of seeds."""

    source: Source | None = None
    """A file, a folder or a dataset on the hub. Each row is the keyword arguments of one task."""
    split: str | None = None
    """The split to read, if the source is a dataset or a folder that has several."""
    seeds: tuple[int, int] | PositiveInt | None = None
    """In place of a source, make a task for each `seed` below this number, or in this range."""

    @model_validator(mode="after")
    def _rows_or_seeds(self) -> Self:
        if (self.source is None) == (self.seeds is None):
            raise ValueError("give either a source, or seeds, which is a number of tasks")
        return self

    def tasks_of(self, name: str, env_factory: Callable[[Row], Callable[[], Any]]) -> list[Task]:
        """Make the tasks. `env_factory` turns a task's arguments into the function that makes its environment."""
        prefix = Path(self.source).stem if self.source else name

        def task(row: Row, number: int) -> Task:
            prompt = f"{name} {json.dumps(row, sort_keys=True, default=str)}"  # What tells two tasks apart.
            return Task(id=f"{prefix}:{number}", prompt=prompt, metadata=row, env=env_factory(row))

        if self.source is not None:
            return load_rows(self.source, self.split, task, parse_cell=lambda _, text: typed(text))
        seeds = range(*self.seeds) if isinstance(self.seeds, tuple) else range(self.seeds or 0)
        return [task({"seed": seed}, seed) for seed in seeds]


class EnvTasks(_RowsOrSeeds):
    """Tasks of a text environment of your own, which is a class that follows `longrein.Env`.

    Each task's arguments go to its constructor.
    """

    env: NamesFile[str]
    """The environment's class, as "file.py:Class" or "module:Class"."""

    @field_validator("env")
    @classmethod
    def _anchor(cls, name: str, info: ValidationInfo) -> str:
        return anchored(name, (info.context or {}).get("folder", Path()))

    def load(self) -> list[Task]:
        """Make the tasks, and check that the class takes each one's arguments."""
        env_class = load_attribute(self.env)

        def env_factory(row: Row) -> Callable[[], Any]:
            try:
                inspect.signature(env_class).bind(**row)
            except TypeError as error:
                raise LongreinError(
                    f"{self.env} cannot be called with {', '.join(row) or 'nothing'}: {error}"
                ) from error
            return functools.partial(env_class, **row)

        return self.tasks_of(self.env.rpartition(":")[2], env_factory)


class OpenEnvTasks(_RowsOrSeeds):
    """Tasks of a running OpenEnv server. Each task's arguments go to its `reset`."""

    url: str
    """The address of the server."""
    prompt: str = ""
    """A system message that says what the environment is."""

    def load(self) -> list[Task]:
        """Ask the server for the schema of its actions, and make the tasks."""
        url = self.url.rstrip("/")
        session = functools.partial(OpenEnvSession, url, self.prompt, action_schema(url))
        return self.tasks_of("openenv", lambda row: functools.partial(session, row))


class SkyrlTasks(TaskSuite):
    """Tasks of skyrl-gym environments, one for each row."""

    source: Source
    """Rows in SkyRL's form: `prompt`, `env_class`, and what that environment reads, such as `reward_spec`."""
    split: str | None = None
    """The split to read, if the source is a dataset or a folder that has several."""
    env_class: str | None = None
    """The environment of the rows that name none."""
    config: MayHoldKeys[dict[str, dict[str, Any]]] = {}
    """Each environment's `env_config`, by its name."""
    imports: list[str] = []
    """Modules that register more environments."""

    def load(self) -> list[Task]:
        """Import the environments, and make a task of each row."""
        try:
            for module in ("skyrl_gym", *self.imports):
                importlib.import_module(module)
        except ImportError as error:
            raise LongreinError(f"These tasks need `pip install skyrl-gym`, and their `imports`: {error}") from error
        return load_rows(self.source, self.split, self._task, parse_cell=self._parse_cell)

    @staticmethod
    def _parse_cell(column: str, text: str) -> Any:
        return text_or_messages(text) if column == "prompt" else typed(text)

    def _task(self, row: Row, number: int) -> Task:
        extras = {key: value for key, value in row.items() if key != "prompt"}
        name = extras.pop("env_class", self.env_class)
        prompt = row.get("prompt")
        if not prompt:
            raise LongreinError("prompt: this key is required")
        if not name:
            raise LongreinError("env_class: this key is required")
        check_registered(name)
        is_text = isinstance(prompt, str)
        messages = [{"role": "user", "content": prompt}] if is_text else checked_messages(prompt, "prompt")
        return Task(
            id=f"{Path(self.source).stem}:{number}",
            prompt=json.dumps(messages),  # `part` hashes this, so another spelling would move rows across a split.
            messages=messages,
            metadata=extras,
            env=functools.partial(SkyrlEnv, name, self.config.get(name, {}), messages, extras),
            source_name=str(extras.get("data_source", "")),
        )
