"""Suites of text environments: your own, skyrl-gym's, and OpenEnv servers."""

import functools
import importlib
import inspect
import json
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


class _Seeded(TaskSuite):
    source: Source | None = None
    """Each row is the keyword arguments of one task."""
    split: str | None = None
    seeds: tuple[int, int] | PositiveInt | None = None
    """In place of a source: a task for each `seed` below this, or in this range."""

    @model_validator(mode="after")
    def _rows_or_seeds(self) -> Self:
        if (self.source is None) == (self.seeds is None):
            raise ValueError("give either a source, or seeds, which is a number of tasks")
        return self

    def tasks_of(self, name: str, make: Any) -> list[Task]:
        """`make` turns a task's arguments into the function that makes its environment."""

        def task(row: Row, number: int) -> Task:
            prompt = f"{name} {json.dumps(row, sort_keys=True, default=str)}"  # What tells two tasks apart.
            return Task(
                f"{Path(self.source).stem if self.source else name}:{number}", prompt, metadata=row, env=make(row)
            )

        if self.source is not None:
            return load_rows(self.source, self.split, task, parse_cell=lambda _, text: typed(text))
        seeds = range(*self.seeds) if isinstance(self.seeds, tuple) else range(self.seeds or 0)
        return [task({"seed": seed}, seed) for seed in seeds]


class EnvTasks(_Seeded):
    env: NamesFile[str]
    """The class, as "file.py:Class" or "module:Class"."""

    @field_validator("env")
    @classmethod
    def _anchor(cls, name: str, info: ValidationInfo) -> str:
        return anchored(name, (info.context or {}).get("folder", Path()))

    def load(self) -> list[Task]:
        kind = load_attribute(self.env)

        def make(row: Row) -> Any:
            try:
                inspect.signature(kind).bind(**row)
            except TypeError as error:
                raise LongreinError(
                    f"{self.env} cannot be called with {', '.join(row) or 'nothing'}: {error}"
                ) from error
            return functools.partial(kind, **row)

        return self.tasks_of(self.env.rpartition(":")[2], make)


class OpenEnvTasks(_Seeded):
    url: str
    prompt: str = ""
    """A system message that says what the environment is."""

    def load(self) -> list[Task]:
        url = self.url.rstrip("/")
        session = functools.partial(OpenEnvSession, url, self.prompt, action_schema(url))
        return self.tasks_of("openenv", lambda row: functools.partial(session, row))


class SkyrlTasks(TaskSuite):
    source: Source
    """In SkyRL's form: `prompt`, `env_class`, and what that environment reads, such as `reward_spec`."""
    split: str | None = None
    env_class: str | None = None
    """For the rows that have none."""
    config: MayHoldKeys[dict[str, dict[str, Any]]] = {}
    """Each environment's `env_config`, by its name."""
    imports: list[str] = []
    """Modules that register more environments."""

    def load(self) -> list[Task]:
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
        if not prompt or not name:
            raise LongreinError(f"{'env_class' if prompt else 'prompt'}: this key is required")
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
