"""Making a config from a TOML file or a dict, with `key=value` arguments on top."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from longrein.config.base import Config, describe
from longrein.config.overrides import with_overrides
from longrein.config.redaction import hide_keys_of, stand_ins, unknown_names
from longrein.runtime.files import read_text
from longrein.runtime.run_folder import RunFolder
from longrein.types.errors import LongreinError

C = TypeVar("C", bound=Config)


def load_config(source: Path | dict[str, Any], overrides: Sequence[str], config_class: type[C]) -> C:
    """Read and check a whole config. From then on, this process hides the config's keys wherever they show."""
    if isinstance(source, dict):
        config = validate_table(source, overrides, config_class)
    else:
        config = validate_table(read_table(source), overrides, config_class, file=source)
    names = unknown_names(config)
    if names:
        raise LongreinError(f"[secrets] names {names[0]!r}, and no text setting or variable has it. Correct it.")
    return config


def read_table(path: Path) -> dict[str, Any]:
    """Read a TOML file. A run's stored config means the folder that it lies in, wherever that has been moved."""
    run = RunFolder(path.parent)
    if run.started and path == run.config and path.exists():
        return run.settings()
    text = read_text(path, "config file")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise LongreinError(f"{path} is not valid TOML: {error}.{_lookalike_hint(text, str(error))}") from error


def _lookalike_hint(text: str, message: str) -> str:
    """Name the character at an error's place if it is not ASCII, as a pasted quote or space may only look like it."""
    place = re.search(r"at line (\d+), column (\d+)", message)
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    if character.isascii():
        return ""
    return f" It has a {unicodedata.name(character, repr(character))} there. Type it again as plain text."


def validate_table(
    table: dict[str, Any], overrides: Sequence[str], config_class: type[C], *, file: Path | None = None
) -> C:
    """Apply the overrides to a table and validate it. Its paths are relative to `file`, if it came from one.

    The table may be only a part of a config, so `[secrets]` may name settings that it lacks.
    """
    folder = file.parent if file else Path()
    table = with_overrides(table, overrides, config_class, folder)
    incomplete = stand_ins(table)
    if incomplete:
        raise LongreinError(
            f"A run does not store what could be a key, so this config lacks a part of {', '.join(incomplete)}. Use "
            "the config that the run began with, or put each value back, in the file or as an override."
        )
    try:
        config = config_class.model_validate(table, context={"folder": folder, "file": file})
    except ValidationError as error:
        # It is not chained, since pydantic's own message would quote a key.
        raise LongreinError(_origin(file, overrides) + describe(error)) from None
    hide_keys_of(config)
    return config


def _origin(file: Path | None, overrides: Sequence[str]) -> str:
    if file is None:
        return ""
    return f"{file} with its overrides: " if overrides else f"{file}: "
