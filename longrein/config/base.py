"""The base of every config class, the annotations that its fields can have, and how a mistake in one is reported."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SecretBytes,
    SecretStr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from longrein.redaction.key_patterns import KeyContext, cleaned
from longrein.types.errors import suggest

T = TypeVar("T")


class Config(BaseModel):
    """A table of settings.

    It cannot be changed once it is made, and an unknown key is an error. The docstring under each field is what the
    manual's reference says of that key.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            known = list(cls.model_fields)
            for key in table:
                if key not in known:
                    raise ValueError(f"unknown key {key!r}. {suggest(key, known)}")
        return table


class Mark(Enum):
    """What a field says of itself, through one of the annotations below. `config/fields.py` finds the marked fields.

    An annotation goes round the field's whole type, as in `Timeout[float | None]`. On a table, it holds for every
    setting in that table.
    """

    MAY_HOLD_KEYS = "may hold keys"
    NAMES_FILE = "names a file"
    ON_COMMAND_LINE = "on a command line"
    REACHES_AGENTS = "reaches agents"
    RUN_IDENTITY = "run identity"
    SCORE_NEUTRAL = "score-neutral"
    TIMEOUT = "time-out"


MayHoldKeys = Annotated[T, Mark.MAY_HOLD_KEYS]
"""A setting that is passed on to another program, such as its variables. What could be a key in it is not stored."""
CommandLine = Annotated[T, Mark.MAY_HOLD_KEYS, Mark.ON_COMMAND_LINE]
"""A setting that becomes a process's arguments. A key in it gets a warning too, as other users can read it there."""
ReachesAgents = Annotated[T, Mark.REACHES_AGENTS]
"""A table whose values an agent may be given. Its keys are kept out of prompts even if they look like words."""
NamesFile = Annotated[T, Mark.NAMES_FILE]
"""A text setting that may name a file, as "/path", "@/path" or "/path.py:attribute". A cluster's nodes get a copy."""
RunIdentity = Annotated[T, Mark.RUN_IDENTITY]
"""A setting that makes a run this run. A resume with another value is refused."""
ScoreNeutral = Annotated[T, Mark.SCORE_NEUTRAL]
"""A setting that changes no episode's score, so an evaluation can go on under another value. Any other is taken to."""
Timeout = Annotated[T, Mark.TIMEOUT]
"""A setting that gives the seconds which something may take, as in `timeout: Timeout[float] = 600`.

By default, a run counts as stalled only after twice its longest time-out.
"""


class IdentifiedBy:
    """The annotation of a table of which only these keys are part of the run's identity.

    It is for a class that is used in several places: `tasks.source` identifies a run, and `eval.tasks.source` does not.
    """

    def __init__(self, *keys: str) -> None:
        self.keys = keys


def optional_table() -> Any:
    """Return the default for a table that may be left out, as if it were there and empty."""
    return Field(default={}, validate_default=True)


class FromCommandLine(str):
    """A value given as `key=value`. As a path, it is relative to where the command was typed."""


def config_folder(info: ValidationInfo) -> Path:
    """Return the folder of the file that is being validated, or else the current folder."""
    return Path((info.context or {}).get("folder", ""))


def folder_of(value: Any, info: ValidationInfo) -> Path:
    """Return the folder that a relative path in this value starts from."""
    return Path() if isinstance(value, FromCommandLine) else config_folder(info)


def resolve_path(value: Any, info: ValidationInfo) -> Any:
    """Make a path absolute. Any other value is left for pydantic to refuse."""
    if not isinstance(value, str | Path):
        return value
    return (folder_of(value, info) / Path(value).expanduser()).resolve()


def _folder_or_name(name: Any, info: ValidationInfo) -> Any:
    if isinstance(name, str) and name:
        for folder in (folder_of(name, info), Path()):
            path = folder / Path(name).expanduser()
            if path.is_dir():
                return str(path.resolve())
    return name


ConfigPath = Annotated[Path, BeforeValidator(resolve_path), Mark.NAMES_FILE]
"""A path that is relative to the config file, or to the current folder if it is given on the command line."""
ModelName = Annotated[str, Field(min_length=1), BeforeValidator(_folder_or_name)]
"""A Hugging Face folder or hub name."""
TemplateArguments = dict[str, JsonValue]
"""What a chat template gets in every call, such as `enable_thinking`. These win over a request's own."""


def table_of(config: BaseModel, **options: Any) -> dict[str, Any]:
    """Dump a config as JSON values, from which another process makes the same config.

    Unlike pydantic's own dump, it has the value of each `SecretStr`. `options` are those of `model_dump`.
    """
    as_json = config.model_dump(mode="json", serialize_as_any=True, **options)
    as_python = config.model_dump(mode="python", serialize_as_any=True, **options)
    return dict(_with_secrets_revealed(as_json, as_python))


def _with_secrets_revealed(as_json: Any, as_python: Any) -> Any:
    if isinstance(as_python, SecretStr):
        return as_python.get_secret_value()
    if isinstance(as_python, SecretBytes):
        return as_python.get_secret_value().decode()
    if isinstance(as_json, dict) and isinstance(as_python, dict):
        return {key: _with_secrets_revealed(item, as_python.get(key)) for key, item in as_json.items()}
    if isinstance(as_json, list) and isinstance(as_python, list | tuple) and len(as_json) == len(as_python):
        return list(map(_with_secrets_revealed, as_json, as_python))
    return as_json


def flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested table with its dotted key. A list counts as one value."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def describe(error: ValidationError) -> str:
    """Word each of pydantic's complaints as `key.path: what is wrong`, without any API key that it would quote."""
    problems = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = "this key is required"
        elif problem["type"] == "value_error":
            message = cleaned(message, KeyContext.NAMED)
        else:
            given = cleaned(repr(problem["input"])[:1000], KeyContext.FREE)
            message = f"{message}, not {given:.80}"
        key = ".".join(map(str, problem["loc"]))
        problems.append(f"{key}: {message}" if key else message)
    return "\n  ".join(problems)
