"""How episodes and turns are laid out in a shard, which is one SQLite file."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import zstandard

from longrein.core.episodes import Episode, EpisodeSettings, Outcome
from longrein.core.errors import Fault
from longrein.core.messages import Message
from longrein.core.turns import NO_ROUTES, Request, Sampling, Turn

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
    episode TEXT NOT NULL, number INTEGER NOT NULL, call TEXT NOT NULL, choice INTEGER NOT NULL,
    policy TEXT NOT NULL, side INTEGER NOT NULL,
    parent INTEGER, shared INTEGER NOT NULL, prompt_tail BLOB NOT NULL, prompt_hash TEXT NOT NULL,
    prefill BLOB NOT NULL,
    sampled BLOB NOT NULL, logprobs BLOB NOT NULL, versions BLOB NOT NULL, sampled_hash TEXT NOT NULL,
    request BLOB NOT NULL, reply TEXT NOT NULL, sampling TEXT NOT NULL, finish_reason TEXT NOT NULL,
    trimmed INTEGER NOT NULL, started REAL NOT NULL, ended REAL NOT NULL, delivered INTEGER NOT NULL,
    routes BLOB NOT NULL,
    PRIMARY KEY (episode, number)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_ARRAYS = {"prompt_tail": "<i4", "prefill": "<i4", "sampled": "<i4", "logprobs": "<f8", "versions": "<i4"}
_ARRAYS["routes"] = "<i2"
_JSON: dict[str, Any] = {
    "request": Request,
    "reply": Message,
    "sampling": Sampling,
    "settings": EpisodeSettings,
    "outcome": Outcome,
}
_COMPRESSED = ("request", "versions", "routes")
"""With zstd. The first repeats the prompt as text, the second is mostly one number, and the third has small ones."""


def to_row(record: Episode | Turn, compressor: zstandard.ZstdCompressor) -> dict[str, Any]:
    row = msgspec.structs.asdict(record)
    if isinstance(record, Turn):
        row |= {"prompt_tail": row.pop("run")[: record.prompt_length - record.shared], "sampled": record.sampled}
    for column, value in row.items():
        if column in _ARRAYS:
            row[column] = np.asarray(value, _ARRAYS[column]).tobytes()
        elif column in _JSON:
            text = msgspec.json.encode(value)
            row[column] = text if column in _COMPRESSED else text.decode()
        if column in _COMPRESSED:
            row[column] = compressor.compress(row[column])
    return row


def episode_from(row: sqlite3.Row) -> Episode:
    return Episode(**_fields(row, Episode.__struct_fields__))


def turn_from(row: sqlite3.Row) -> Turn:
    fields = _fields(row, tuple(row.keys()))
    if len(fields["sampled"]) != len(fields["logprobs"]):
        raise ValueError(f"turn {row['number']} of {row['episode']} does not have a logprob for each token")
    run, routes = np.concatenate([fields.pop("prompt_tail"), fields.pop("sampled")]), fields.pop("routes")
    return Turn(
        run=run, routes=routes.reshape(len(run) - (not row["shared"]), -1) if len(routes) else NO_ROUTES, **fields
    )


def _fields(row: sqlite3.Row, columns: tuple[str, ...]) -> dict[str, Any]:
    fields = {column: row[column] for column in columns}
    for column, value in fields.items():
        if column in _COMPRESSED:
            value = zstandard.decompress(value)
        if column in _ARRAYS:
            fields[column] = np.frombuffer(value, _ARRAYS[column])
        elif column in _JSON:
            fields[column] = msgspec.json.decode(value, type=_JSON[column])
        elif column in ("delivered", "trimmed", "side"):
            fields[column] = bool(value)
    return fields


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ValueError, zstandard.ZstdError) as error:
        raise Fault(f"The trajectory store {path} failed: {error}.") from error
