"""Tasks as the rows of a JSONL file."""

import json
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, ValidationError, field_validator, model_validator

from longrein.core.config import Config, ConfigPath, describe
from longrein.core.errors import LongreinError
from longrein.core.files import read_text
from longrein.core.plugins import anchored, load_attribute
from longrein.tasks.task import Task, TaskSuite, Verifier
from longrein.tasks.verifiers import CommandVerifier, FunctionVerifier


def _check_path(path: str) -> str:
    if not PurePosixPath(path).name or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError(f"{path!r} must be a file's path, with no '..' in it")
    return path


_Files = dict[Annotated[str, AfterValidator(_check_path)], str]


class _VerifierRow(Config):
    command: str | None = Field(None, pattern=r"\S")
    function: str | None = None
    files: _Files = {}
    timeout: PositiveFloat = 300

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.command is None) == (self.function is None):
            raise ValueError('give either a "command" or a "function"')
        if self.function and self.files:
            raise ValueError('"files" go with a "command". A function can call attempt.sandbox.write')
        return self


class _Row(Config):
    id: str | int | None = None
    prompt: str = Field(pattern=r"\S")
    verifier: _VerifierRow | None = None
    files: _Files = {}
    image: str | None = None
    metadata: dict[str, Any] = {}

    @field_validator("verifier", mode="before")
    @classmethod
    def _command_alone(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str) else value


class JsonlTasks(TaskSuite):
    source: ConfigPath

    def load(self) -> list[Task]:
        tasks: dict[str, Task] = {}
        # Not splitlines(), which also splits at characters that JSON strings may hold.
        for number, line in enumerate(read_text(self.source, "task file").split("\n"), 1):
            if not line.strip():
                continue
            try:
                task = self._task(line, number)
                if tasks.setdefault(task.id, task) is not task:
                    raise LongreinError(f"an earlier row has the id {task.id!r} too. Give each task its own.")
            except LongreinError as error:
                raise LongreinError(f"{self.source}, line {number}: {error}") from error
        if not tasks:
            raise LongreinError(f"{self.source} has no tasks. Write one JSON object on each line.")
        return list(tasks.values())

    def _task(self, line: str, number: int) -> Task:
        try:
            fields = json.loads(line)
            if not isinstance(fields, dict):
                raise LongreinError("each line must be one JSON object, with no list around them.")
            json.dumps(fields, ensure_ascii=False).encode()
            # Tools that write tables give a missing value as null.
            row = _Row.model_validate({key: value for key, value in fields.items() if value is not None})
        except ValidationError as error:
            raise LongreinError(describe(error)) from error
        except json.JSONDecodeError as error:
            raise LongreinError(f"{error.msg} at column {error.colno}. Each line must be one JSON object.") from error
        except UnicodeEncodeError as error:
            raise LongreinError("it has half of a surrogate pair, which is not text. Remove it.") from error
        task_id = f"{self.source.stem}:{number}" if row.id is None else str(row.id)
        verifier = self._verifier(row.verifier) if row.verifier else None
        return Task(task_id, row.prompt, verifier, row.files, row.image, row.metadata)

    def _verifier(self, row: _VerifierRow) -> Verifier:
        if row.command is not None:
            return CommandVerifier(row.command, row.files, row.timeout)
        assert row.function is not None
        function = load_attribute(anchored(row.function, self.source.parent))
        if not callable(function):
            raise LongreinError(f"{row.function} is not a function.")
        return FunctionVerifier(row.function, function, row.timeout)
