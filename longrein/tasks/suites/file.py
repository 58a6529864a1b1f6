"""Your own tasks, as the rows of a file or a dataset. Rows that were written for verl or SkyRL are among them."""

import functools
import re
from contextlib import suppress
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

_Key = Literal["id", "prompt", "verifier", "solution", "files", "image", "metadata", "data_source", "ground_truth"]
_KEYS = (*get_args(_Key), *REWARD_COLUMNS)
_PEERS_COLUMNS = ("ability", "extra_info", "env_class", "agent_name")
_OBJECT_COLUMNS = (*REWARD_COLUMNS, "extra_info")
_MATHS_ENVIRONMENTS = ("gsm8k", "aime")
"""Those of skyrl-gym that only compare one reply with the ground truth."""
_MATHS_FUNCTION = "longrein:math_answer"
_MATHS_VERIFIER = MathVerifier()
_LOOSE_OBJECT = re.compile(r"\s*\{(\S|\s+\W?\w+\W?\s*(:|\s=))")
"""An object in some other syntax. In a shell, a space and a command follow the brace."""

_Name = Annotated[str, StringConstraints(strip_whitespace=True)]


class _Reply(Config):
    reply: str


class _Row(Config):
    id: _Name | int | None = None
    prompt: str
    verifier: VerifierConfig | None = None
    solution: Annotated[str | _Reply | None, BeforeValidator(lambda value: _object_with("reply", value))] = None
    files: Annotated[Files, BeforeValidator(structured)] = Field(default_factory=dict)
    image: _Name | None = None
    metadata: Annotated[dict[str, Any], BeforeValidator(structured)] = Field(default_factory=dict)

    @field_validator("verifier", mode="before")
    @classmethod
    def _object_or_command(cls, value: Any) -> Any:
        value = structured(value)
        if isinstance(value, str) and _LOOSE_OBJECT.match(value):
            raise ValueError(f"{value!r:.60} is neither a shell command nor JSON. Put its keys in straight quotes")
        return value


_ROW_KEYS = frozenset(_Row.model_fields)


class FileTasks(TaskSuite):
    source: Source
    split: str | None = None
    verifier: VerifierConfig | None = None
    """For the rows that have none."""
    columns: dict[str, _Key] = {}
    """The key that a column is read as. With "metadata", it is kept there under its own name."""

    def load(self) -> list[Task]:
        reader = _RowReader(self)
        headers = {"prompt", *(name.lower() for name in self.columns)}
        tasks = load_rows(self.source, self.split, reader.task, headers=headers, parse_cell=reader.parse_cell)
        if absent := sorted(name for name in self.columns if name.lower() not in reader.renamed):
            raise LongreinError(f"`columns` names {absent[0]!r}, and no row of {self.source} has that column.")
        if reader.unknown:
            log.info(f"These columns of {self.source} are only kept as metadata: {', '.join(sorted(reader.unknown))}.")
        return tasks


class _RowReader:
    def __init__(self, suite: FileTasks) -> None:
        self._suite = suite
        self._keys_of_columns = {name.lower(): key for name, key in suite.columns.items()}
        self._stem = Path(suite.source).stem
        self._context = {"folder": Path(suite.source).parent}
        self._ids: set[str] = set()
        self.renamed: set[str] = set()
        self.unknown: set[str] = set()

    def parse_cell(self, column: str, text: str) -> Any:
        is_prompt = self._keys_of_columns.get(column, column) == "prompt"
        return text_or_messages(text) if is_prompt else text

    def task(self, columns: Row, number: int) -> Task | None:
        fields, others = self._sorted(columns)
        if self._is_left_out(fields, others, number):
            return None
        messages = []
        if isinstance(prompt := _prompt_in(fields.get("prompt")), list):
            messages = checked_messages(prompt, "prompt")
            fields["prompt"] = as_one_text(messages)
        row = _Row.model_validate(fields, context=self._context)
        if not row.prompt.strip():
            raise LongreinError("its prompt is empty. Fill it in, or remove the row.")
        if twice := row.metadata.keys() & others.keys():
            raise LongreinError(f"{twice.pop()!r} is both a column and a key of metadata. Rename one.")
        metadata = row.metadata | others
        verifier, solution = self._grading(row, metadata, ground_truth_in(others))
        return Task(
            id=self._unique_id(row, number),
            prompt=row.prompt,
            messages=messages or (),
            verifier=verifier,
            solution=solution,
            files=row.files,
            metadata=metadata,
            sandbox=_sandbox_of(row.image),
            source_name=str(others.get("data_source", "")).strip(),
        )

    def _is_left_out(self, fields: Row, others: Row, number: int) -> bool:
        """It is asked before a row is checked, since a hub's rows cannot be mended but only excluded."""
        suite = self._suite
        task_id = f"{self._stem}:{number}" if fields.get("id") is None else str(fields["id"]).strip()
        return not suite.wants(task_id) or (bool(suite.where) and not suite.may_match(others))

    def _sorted(self, columns: Row) -> tuple[Row, Row]:
        """The columns that are fields of `_Row`, and the others."""
        fields: Row = {}
        others: Row = {}
        for name, value in columns.items():
            key: str | None = self._keys_of_columns.get(name.lower())
            if key is None:
                key = name
                if name not in _KEYS:
                    self._check_unknown(name, columns)
            else:
                self.renamed.add(name.lower())
                if key == "metadata":
                    others[name] = value
                    continue
            if key in fields or key in others:
                raise LongreinError(f'two columns give its {key}. Set `columns.{key} = "metadata"` beside `source`.')
            if key in _ROW_KEYS:
                fields[key] = value
            else:
                others[key] = structured(value) if key in _OBJECT_COLUMNS else value
        return fields, others

    def _check_unknown(self, name: str, columns: Row) -> None:
        fix = f'If it is only to be kept, set `columns.{name} = "metadata"` beside `source`.'
        if name in ("images", "videos"):
            if columns[name]:
                raise LongreinError(f"it has {name}, and a prompt can only be text. {fix}")
        elif (
            (meant := misspelling_of(name, _KEYS))
            and meant not in columns
            and meant not in self._keys_of_columns.values()
        ):
            raise LongreinError(f"unknown key {name!r}. Did you mean {meant!r}? {fix}")
        if name not in _PEERS_COLUMNS:
            self.unknown.add(name)

    def _unique_id(self, row: _Row, number: int) -> str:
        task_id = f"{self._stem}:{number}" if row.id is None else str(row.id)
        if task_id in self._ids:
            raise LongreinError(f"an earlier row has the id {task_id!r} too. Give each task its own.")
        self._ids.add(task_id)
        return task_id

    def _grading(self, row: _Row, metadata: Row, ground_truth: Any) -> tuple[Verifier | None, Solution | None]:
        config = row.verifier or self._suite.verifier
        solution = _solution_of(row, is_reply=ground_truth is not None)
        if config is None:
            _check_environment(metadata)
        if config is None and ground_truth is None:
            return None, solution
        _warn_of_tools(metadata)
        if config is not None and config.function != _MATHS_FUNCTION:
            return self._shared_verifier if row.verifier is None else row.verifier.build(), solution
        try:
            answer = as_latex(ground_truth_in(metadata))
            if config is None:
                _check_is_maths(answer, metadata)
        except LongreinError as error:
            raise LongreinError(
                f"{error}, so the maths grader cannot score it. Set `verifier.function` beside `source` to a function "
                f'of your own, or to "{_MATHS_FUNCTION}" if its answer is one that math-verify can compare. '
                "`exclude` or `where` leaves such rows out."
            ) from error
        return _MATHS_VERIFIER, solution or Solution(reply=f"\\boxed{{{answer}}}")

    @functools.cached_property
    def _shared_verifier(self) -> Verifier:
        assert self._suite.verifier is not None
        return self._suite.verifier.build()


def _prompt_in(value: Any) -> Any:
    """A table that was once CSV keeps its messages as JSON text, in parquet too. Any other text stays text."""
    if isinstance(value, str) and value.endswith("}]"):
        with suppress(LongreinError, ValueError):
            return text_or_messages(value)
    return value


def _solution_of(row: _Row, *, is_reply: bool) -> Solution | None:
    """Beside a ground truth, a solution is a worked answer, and must not be run."""
    if isinstance(row.solution, _Reply):
        return Solution(reply=row.solution.reply)
    if not row.solution:
        return None
    return Solution(reply=row.solution) if is_reply else Solution(row.solution)


def _check_environment(metadata: Row) -> None:
    if (name := metadata.get("env_class", _MATHS_ENVIRONMENTS[0])) not in _MATHS_ENVIRONMENTS:
        raise LongreinError(f'it is for the environment {name!r}. Set `kind = "skyrl-gym"` beside `source`.')


def _check_is_maths(answer: str, metadata: Row) -> None:
    """verl keeps test cases, search answers and replies for a reward model in the same column."""
    for name in REWARD_COLUMNS:
        if isinstance(reward := metadata.get(name), dict) and reward.get("style") == "model":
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
    """Reads text that is an object with this key, and leaves any other as it is."""
    return structured(value) if isinstance(value, str) and re.match(rf"""\s*\{{\s*["']{key}["']""", value) else value


@functools.lru_cache(maxsize=1024)
def _sandbox_of(image: str | None) -> SandboxSpec:
    """Rows share it, as there can be millions."""
    return SandboxSpec(image)
