"""Your own tasks, as the rows of a file."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from longrein.core.config import Config
from longrein.core.errors import LongreinError
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.rows import Row, Source, load_rows, structured, with_lower_headers
from longrein.tasks.suite import TaskSuite
from longrein.tasks.task import Solution, Task
from longrein.tasks.verifiers import Files, VerifierConfig


class _Row(Config):
    id: str | int | None = None
    prompt: str = Field(pattern=r"\S")
    verifier: VerifierConfig | None = None
    solution: str | None = None
    files: Files = {}
    image: str | None = None
    metadata: dict[str, Any] = {}

    @field_validator("verifier", "files", "metadata", mode="before")
    @classmethod
    def _from_cell(cls, value: Any) -> Any:
        return structured(value)


class FileTasks(TaskSuite):
    source: Source
    split: str | None = None
    verifier: VerifierConfig | None = None
    """For the rows that have none."""

    def load(self) -> list[Task]:
        ids, path = set[str](), Path(self.source)

        def make(fields: Row, number: int) -> Task:
            row = _Row.model_validate(with_lower_headers(fields), context={"folder": path.parent})
            task_id = f"{path.stem}:{number}" if row.id is None else str(row.id)
            if task_id in ids:
                raise LongreinError(f"an earlier row has the id {task_id!r} too. Give each task its own.")
            ids.add(task_id)
            verifier, solution = row.verifier or self.verifier, Solution(row.solution) if row.solution else None
            spec = SandboxSpec(row.image)
            return Task(
                task_id,
                row.prompt,
                verifier.build() if verifier else None,
                row.files,
                row.metadata,
                spec,
                solution=solution,
            )

        return load_rows(self.source, self.split, make)
