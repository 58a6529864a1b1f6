"""The base of every config class, and how a mistake in one is reported."""

from collections.abc import Iterator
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
MAY_HOLD_KEYS = "may hold keys"
MayHoldKeys = Annotated[T, MAY_HOLD_KEYS]
"""A setting that is passed on to another program, such as its variables, its command line or its own settings."""


class Config(BaseModel):
    """A table of settings. An unknown key is an error."""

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
        known = list(cls.model_fields)
        for key in table if isinstance(table, dict) else ():
            if key not in known:
                raise ValueError(f"unknown key {key!r}. {suggest(key, known)}")
        return table


def table_of(config: BaseModel, **options: Any) -> dict[str, Any]:
    """As JSON values, from which another process makes the same config. `options` are those of `model_dump`.

    Unlike pydantic's own dump, it has the value of each `SecretStr`.
    """

    def revealed(dumped: Any, value: Any) -> Any:
        if isinstance(value, SecretStr):
            return value.get_secret_value()
        if isinstance(value, SecretBytes):
            return value.get_secret_value().decode()
        if isinstance(dumped, dict) and isinstance(value, dict):
            return {key: revealed(item, value.get(key)) for key, item in dumped.items()}
        if isinstance(dumped, list) and isinstance(value, list | tuple) and len(dumped) == len(value):
            return list(map(revealed, dumped, value))
        return dumped

    as_json, as_python = (config.model_dump(mode=mode, serialize_as_any=True, **options) for mode in ("json", "python"))
    return dict(revealed(as_json, as_python))


def optional_table() -> Any:
    """The default of a table that may be left out, as if it were there and empty."""
    return Field(default={}, validate_default=True)


class FromCommandLine(str):
    """A value given as `key=value`. As a path, it is relative to where the command was typed."""


def folder_of(value: Any, info: ValidationInfo) -> Path:
    """What a path in this value is relative to."""
    return Path() if isinstance(value, FromCommandLine) else Path((info.context or {}).get("folder", ""))


def resolve_path(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    return (folder_of(value, info) / Path(value).expanduser()).resolve()


ConfigPath = Annotated[Path, BeforeValidator(resolve_path)]
"""A path that is relative to the config file."""


def _folder_or_name(name: Any, info: ValidationInfo) -> Any:
    if isinstance(name, str) and name:
        for folder in (folder_of(name, info), Path()):
            if (path := folder / Path(name).expanduser()).is_dir():
                return str(path.resolve())
    return name


ModelName = Annotated[str, Field(min_length=1), BeforeValidator(_folder_or_name)]
"""A Hugging Face folder or hub name."""


TemplateArguments = dict[str, JsonValue]
"""What a chat template gets in every call, such as `enable_thinking`. These win over a request's own."""


def describe(error: ValidationError) -> str:
    """Each problem as `key.path: what is wrong`."""
    problems = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = "this key is required"
        elif problem["type"] != "value_error":
            message = f"{message}, not {cleaned(repr(problem['input'])[:1000], KeyContext.FREE):.80}"
        else:
            message = cleaned(message, KeyContext.NAMED)
        place = ".".join(map(str, problem["loc"]))
        problems.append(f"{place}: {message}" if place else message)
    return "\n  ".join(problems)


def flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
