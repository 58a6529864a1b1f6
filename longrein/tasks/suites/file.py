"""Your own tasks, as the rows of a file or a dataset. Rows that were written for verl or SkyRL are among them."""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, StringConstraints, field_validator

from longrein.config.base import Config
from longrein.data.columns import misspelling_of, structured, text_or_messages
from longrein.data.rows import Row, Source, load_rows
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.maths import REWARD_COLUMNS, MathVerifier, as_latex, ground_truth_in
from longrein.tasks.prompts import as_one_text, checked_messages
from longrein.tasks.suite import TaskSuite
from longrein.tasks.task import Solution, Task, Verifier
from longrein.tasks.verifiers import Files, VerifierConfig
from longrein.telemetry.logs import log, warn_once
from longrein.types.errors import LongreinError

_ColumnKey = Literal[
    "id", "prompt", "verifier", "solution", "files", "image", "metadata", "data_source", "ground_truth"
]
_KEYS = (*get_args(_ColumnKey), *REWARD_COLUMNS)
_VERL_AND_SKYRL_COLUMNS = ("ability", "extra_info", "env_class", "agent_name")
_OBJECT_COLUMNS = (*REWARD_COLUMNS, "extra_info")
_MATH_ENVIRONMENTS = ("gsm8k", "aime")
"""The environments of skyrl-gym that only compare one reply with the ground truth."""
_MATH_FUNCTION = "longrein:math_answer"
_MATH_VERIFIER = MathVerifier()
_LOOSE_OBJECT = re.compile(r"\s*\{(\S|\s+\W?\w+\W?\s*(:|\s=))")
"""An object in some other syntax. In a shell, a space and a command follow the brace."""

_TrimmedText = Annotated[str, StringConstraints(strip_whitespace=True)]


class _ReplySolution(Config):
    reply: str


class _TaskRow(Config):
    """The columns of a row that make up its task. Any other is kept as metadata."""

    id: _TrimmedText | int | None = None
    prompt: str
    verifier: VerifierConfig | None = None
    solution: Annotated[str | _ReplySolution | None, BeforeValidator(lambda value: _object_with("reply", value))] = None
    files: Annotated[Files, BeforeValidator(structured)] = Field(default_factory=dict)
    image: _TrimmedText | None = None
    metadata: Annotated[dict[str, Any], BeforeValidator(structured)] = Field(default_factory=dict)

    @field_validator("verifier", mode="before")
    @classmethod
    def _object_or_command(cls, value: Any) -> Any:
        value = structured(value)
        if isinstance(value, str) and _LOOSE_OBJECT.match(value):
            raise ValueError(f"{value!r:.60} is neither a shell command nor JSON. Put its keys in straight quotes")
        return value


_ROW_KEYS = frozenset(_TaskRow.model_fields)


class FileTasks(TaskSuite):
    """Your own tasks: one for each row of a file, a folder or a dataset on the hub."""

    source: Source
    """A JSONL, JSON, CSV, parquet or spreadsheet file, a dataset's folder, or a hub name such as "owner/name"."""
    split: str | None = None
    """The split to read, if the source is a folder or a hub dataset that has several."""
    verifier: VerifierConfig | None = None
    """The verifier of the rows that have none of their own."""
    columns: dict[str, _ColumnKey] = {}
    """The key that a column is read as, by the column's name. With "metadata", it is kept there under its own name."""

    def load(self) -> list[Task]:
        """Make a task of each row."""
        reader = _RowReader(self)
        headers = {"prompt", *(name.lower() for name in self.columns)}
        tasks = load_rows(self.source, self.split, reader.task, headers=headers, parse_cell=reader.parse_cell)
        absent = sorted(name for name in self.columns if name.lower() not in reader.renamed)
        if absent:
            raise LongreinError(f"`columns` names {absent[0]!r}, and no row of {self.source} has that column.")
        if reader.unknown:
            log.info(f"These columns of {self.source} are only kept as metadata: {', '.join(sorted(reader.unknown))}.")
        return tasks


@dataclass(frozen=True)
class _PromptCell:
    """A table's cell with a prompt. It is parsed late, so that a row with broken messages can still be excluded."""

    text: str


class _RowReader:
    """The maker of one suite's tasks, which remembers what it has seen in earlier rows."""

    def __init__(self, suite: FileTasks) -> None:
        self._suite = suite
        self._keys_of_columns = {name.lower(): key for name, key in suite.columns.items()}
        self._stem = Path(suite.source).stem
        self._context = {"folder": Path(suite.source).parent}
        self._ids: set[str] = set()
        self.renamed: set[str] = set()
        """The columns of the suite's `columns` that some row has had."""
        self.unknown: set[str] = set()
        """The columns that were kept as metadata although nothing said to."""

    def parse_cell(self, column: str, text: str) -> Any:
        is_prompt = self._keys_of_columns.get(column, column) == "prompt"
        return _PromptCell(text) if is_prompt else text

    def task(self, columns: Row, number: int) -> Task | None:
        fields, extras = self._split_columns(columns)
        if self._is_left_out(fields, extras, number):
            return None
        messages = []
        prompt = _prompt_in(fields.get("prompt"))
        if isinstance(prompt, list):
            messages = checked_messages(prompt, "prompt")
            fields["prompt"] = as_one_text(messages)
        elif prompt is not None:
            fields["prompt"] = prompt
        row = _TaskRow.model_validate(fields, context=self._context)
        if not row.prompt.strip():
            raise LongreinError("its prompt is empty. Fill it in, or remove the row.")
        clashes = row.metadata.keys() & extras.keys()
        if clashes:
            raise LongreinError(f"{clashes.pop()!r} is both a column and a key of metadata. Rename one.")
        metadata = row.metadata | extras
        verifier, solution = self._grading(row, metadata, ground_truth_in(extras))
        return Task(
            id=self._unique_id(row, number),
            prompt=row.prompt,
            messages=messages or (),
            verifier=verifier,
            solution=solution,
            files=row.files,
            metadata=metadata,
            sandbox=_sandbox_of(row.image),
            source_name=str(extras.get("data_source", "")).strip(),
        )

    def _is_left_out(self, fields: Row, extras: Row, number: int) -> bool:
        """Return whether the suite's keys leave a row out.

        This is asked before the row is checked, since a hub's rows cannot be mended but only excluded.
        """
        suite = self._suite
        task_id = f"{self._stem}:{number}" if fields.get("id") is None else str(fields["id"]).strip()
        return not suite.wants(task_id) or (bool(suite.where) and not suite.may_match(extras))

    def _split_columns(self, columns: Row) -> tuple[Row, Row]:
        """Return the columns that are fields of `_TaskRow`, and the extra ones, each under the key it is read as."""
        fields: Row = {}
        extras: Row = {}
        for name, value in columns.items():
            key: str | None = self._keys_of_columns.get(name.lower())
            if key is None:
                key = name
                if name not in _KEYS:
                    self._check_unknown(name, columns)
            else:
                self.renamed.add(name.lower())
                if key == "metadata":
                    extras[name] = value
                    continue
            if key in fields or key in extras:
                raise LongreinError(f'two columns give its {key}. Set `columns.{key} = "metadata"` beside `source`.')
            if key in _ROW_KEYS:
                fields[key] = value
            else:
                extras[key] = structured(value) if key in _OBJECT_COLUMNS else value
        return fields, extras

    def _check_unknown(self, name: str, columns: Row) -> None:
        fix = f'If it is only to be kept, set `columns.{name} = "metadata"` beside `source`.'
        if name in ("images", "videos"):
            if columns[name]:
                raise LongreinError(f"it has {name}, and a prompt can only be text. {fix}")
        else:
            meant = misspelling_of(name, _KEYS)
            if meant and meant not in columns and meant not in self._keys_of_columns.values():
                raise LongreinError(f"unknown key {name!r}. Did you mean {meant!r}? {fix}")
        if name not in _VERL_AND_SKYRL_COLUMNS:
            self.unknown.add(name)

    def _unique_id(self, row: _TaskRow, number: int) -> str:
        task_id = f"{self._stem}:{number}" if row.id is None else str(row.id)
        if task_id in self._ids:
            raise LongreinError(f"an earlier row has the id {task_id!r} too. Give each task its own.")
        self._ids.add(task_id)
        return task_id

    def _grading(self, row: _TaskRow, metadata: Row, ground_truth: Any) -> tuple[Verifier | None, Solution | None]:
        """Return a row's verifier and its reference solution."""
        config = row.verifier or self._suite.verifier
        solution = _solution_of(row, is_reply=ground_truth is not None)
        if config is None:
            _check_environment(metadata)
        if config is None and ground_truth is None:
            return None, solution
        _warn_of_tools(metadata)
        if config is not None and config.function != _MATH_FUNCTION:
            verifier = self._shared_verifier if row.verifier is None else row.verifier.build()
            return verifier, solution
        try:
            answer = as_latex(ground_truth_in(metadata))
            if config is None:
                _check_is_math(answer, metadata)
        except LongreinError as error:
            raise LongreinError(
                f"{error}, so the maths grader cannot score it. Set `verifier.function` beside `source` to a function "
                f'of your own, or to "{_MATH_FUNCTION}" if its answer is one that math-verify can compare. '
                "`exclude` or `where` leaves such rows out."
            ) from error
        return _MATH_VERIFIER, solution or Solution(reply=f"\\boxed{{{answer}}}")

    @functools.cached_property
    def _shared_verifier(self) -> Verifier:
        assert self._suite.verifier is not None
        return self._suite.verifier.build()


def _prompt_in(value: Any) -> Any:
    """Parse messages that are stored as JSON text, as in a parquet file that was once CSV. Other text stays text."""
    if isinstance(value, _PromptCell):
        return text_or_messages(value.text)
    if isinstance(value, str) and value.endswith("}]"):
        with suppress(LongreinError, ValueError):
            return text_or_messages(value)
    return value


def _solution_of(row: _TaskRow, *, is_reply: bool) -> Solution | None:
    """Return a row's solution. With `is_reply`, as beside a ground truth, it is a worked answer and must not be run."""
    if isinstance(row.solution, _ReplySolution):
        return Solution(reply=row.solution.reply)
    if not row.solution:
        return None
    return Solution(reply=row.solution) if is_reply else Solution(row.solution)


def _check_environment(metadata: Row) -> None:
    name = metadata.get("env_class")
    if name is not None and name not in _MATH_ENVIRONMENTS:
        raise LongreinError(f'it is for the environment {name!r}. Set `kind = "skyrl-gym"` beside `source`.')


def _check_is_math(answer: str, metadata: Row) -> None:
    """Refuse a ground truth that is not for the maths grader.

    verl keeps test cases, search answers and replies for a reward model in the same column.
    """
    for name in REWARD_COLUMNS:
        reward = metadata.get(name)
        if isinstance(reward, dict) and reward.get("style") == "model":
            raise LongreinError("it is meant for a reward model")
    ability = str(metadata.get("ability", ""))
    if ability and "math" not in ability.lower():
        raise LongreinError(f"its ability is {ability!r}")
    if not ability and re.fullmatch(r"[^\\{=+^]*[^\W\d_]{3}[^\\{=+^]*", answer[:200]):
        raise LongreinError(f"its ground truth, {answer!r:.60}, is words")


def _warn_of_tools(metadata: Row) -> None:
    extra_info = metadata.get("extra_info")
    if isinstance(extra_info, dict) and (extra_info.get("tools_kwargs") or extra_info.get("interaction_kwargs")):
        warn_once("These rows are set up for verl's tools or interactions, which the model is not offered here.")


def _object_with(key: str, value: Any) -> Any:
    """Parse text that is an object with this key, and leave any other value as it is."""
    if isinstance(value, str) and re.match(rf"""\s*\{{\s*["']{key}["']""", value):
        return structured(value)
    return value


@functools.lru_cache(maxsize=1024)
def _sandbox_of(image: str | None) -> SandboxSpec:
    """Return the spec for an image. Rows share it, as there can be millions."""
    return SandboxSpec(image=image)
