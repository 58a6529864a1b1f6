"""How episodes and turns are laid out in a shard, which is one SQLite file."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longrein.core.episodes import Episode, EpisodeSettings, Outcome
from longrein.core.errors import Fault
from longrein.core.messages import Message
from longrein.core.turns import Request, Sampling, Turn

FORMAT = 1
"""Kept in `PRAGMA user_version`."""

TABLES = f"""
BEGIN;
CREATE TABLE episodes (
    id TEXT PRIMARY KEY, opened REAL NOT NULL, settings TEXT NOT NULL, status TEXT NOT NULL,
    outcome TEXT NOT NULL, ended REAL, key_hash TEXT
);
CREATE INDEX episodes_by_status ON episodes (status, opened);
CREATE TABLE turns (
    episode TEXT NOT NULL, number INTEGER NOT NULL, policy TEXT NOT NULL,
    parent INTEGER, shared INTEGER NOT NULL, prompt_tail BLOB NOT NULL, prompt_hash TEXT NOT NULL,
    prefill BLOB NOT NULL,
    sampled BLOB NOT NULL, logprobs BLOB NOT NULL, versions BLOB NOT NULL, sampled_hash TEXT NOT NULL,
    request TEXT NOT NULL, reply TEXT NOT NULL, sampling TEXT NOT NULL, finish_reason TEXT NOT NULL,
    trimmed INTEGER NOT NULL, started REAL NOT NULL, ended REAL NOT NULL, delivered INTEGER NOT NULL,
    PRIMARY KEY (episode, number)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_ARRAYS = {"prompt_tail": "<i4", "prefill": "<i4", "sampled": "<i4", "logprobs": "<f8", "versions": "<i4"}
_JSON: dict[str, Any] = {
    "request": Request,
    "reply": Message,
    "sampling": Sampling,
    "settings": EpisodeSettings,
    "outcome": Outcome,
}


def to_row(record: Episode | Turn) -> dict[str, Any]:
    row = msgspec.structs.asdict(record)
    for column, value in row.items():
        if column in _ARRAYS:
            row[column] = np.asarray(value, _ARRAYS[column]).tobytes()
        elif column in _JSON:
            row[column] = msgspec.json.encode(value).decode()
    return row


def episode_from(row: sqlite3.Row) -> Episode:
    return Episode(**_fields(row, Episode.__struct_fields__))


def turn_from(row: sqlite3.Row) -> Turn:
    return Turn(**_fields(row, Turn.__struct_fields__))


def _fields(row: sqlite3.Row, columns: tuple[str, ...]) -> dict[str, Any]:
    fields = {column: row[column] for column in columns}
    for column, value in fields.items():
        if column in _ARRAYS:
            fields[column] = np.frombuffer(value, _ARRAYS[column])
        elif column in _JSON:
            fields[column] = msgspec.json.decode(value, type=_JSON[column])
        elif column in ("delivered", "trimmed"):
            fields[column] = bool(value)
    return fields


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ValueError) as error:
        raise Fault(f"The trajectory store {path} failed: {error}.") from error
