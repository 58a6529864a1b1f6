"""How episodes and turns are laid out in a shard, which is one SQLite file."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
import zstandard

from longrein.runtime.files import check_format
from longrein.types.episodes import EpisodeRecord, EpisodeSettings, Outcome
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput
from longrein.types.messages import Message
from longrein.types.turns import NO_ROUTED_EXPERTS, RecordedRequest, Sampling, Turn

FORMAT = 3
"""Kept in `PRAGMA user_version`. Format 1 has `TABLES`, 2 adds the listing, and 3 the checksums and the rewards."""

TABLES = """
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
PRAGMA user_version = 1;
COMMIT;
"""

FROM_TURNS = {
    "turns": "(SELECT count(*) FROM turns WHERE episode = id)",
    "tokens": "(SELECT ifnull(sum(length(logprobs)), 0) / 8 FROM turns WHERE episode = id)",
    "version": "(SELECT first_version(versions) FROM turns WHERE episode = id AND length(logprobs) ORDER BY number)",
}
"""In the listing these are out of date while an episode is open, so that a call writes nothing but its turn."""
RELIST = f"""
INSERT OR REPLACE INTO listing SELECT
    id, status, ifnull(json_extract(settings, '$.evaluation'), 0), opened, ended, ended - opened,
    (SELECT min(opened, ifnull(min(json_extract(value, '$.started')), opened)) FROM json_each(outcome, '$.spans')),
    json_extract(settings, '$.task'), json_extract(settings, '$.group'), json_extract(outcome, '$.reward'),
    {", ".join(FROM_TURNS.values())}
FROM episodes
"""
_LISTING = f"""
CREATE TABLE {{place}}.listing (
    id TEXT PRIMARY KEY, status TEXT NOT NULL, evaluation INTEGER NOT NULL, opened REAL NOT NULL, ended REAL,
    seconds REAL, began REAL NOT NULL, task TEXT, group_id TEXT, reward REAL,
    turns INTEGER NOT NULL, tokens INTEGER NOT NULL, version INTEGER
) WITHOUT ROWID;
{RELIST};
CREATE INDEX {{place}}.by_opened ON listing (status, evaluation, opened, id, reward);
CREATE INDEX {{place}}.by_reward ON listing (status, evaluation, reward, opened, id);
CREATE INDEX {{place}}.by_turns ON listing (status, evaluation, turns, opened, id, reward);
CREATE INDEX {{place}}.by_tokens ON listing (status, evaluation, tokens, opened, id, reward);
CREATE INDEX {{place}}.by_seconds ON listing (status, evaluation, seconds, opened, id, reward);
CREATE INDEX {{place}}.by_task ON listing (task, status, evaluation, opened, id, reward, version);
CREATE INDEX {{place}}.by_version ON listing (version, status, evaluation, opened, id, reward);
CREATE INDEX {{place}}.by_group ON listing (group_id);
CREATE INDEX {{place}}.by_ended ON listing (ended, began);
"""
"""What episodes are filtered and sorted by. It only repeats the other tables, whose rows are large."""
CHECKSUMS = "ALTER TABLE episodes ADD checksum INTEGER; ALTER TABLE turns ADD checksum INTEGER;"
"""Each is of its row's other columns, but for `key_hash`. A row that an earlier format stored has none."""
_REWARDS = """
CREATE TABLE rewards (
    number INTEGER PRIMARY KEY AUTOINCREMENT, episode TEXT NOT NULL, turn INTEGER, received REAL NOT NULL
);
CREATE INDEX rewards_by_episode ON rewards (episode);
"""
"""The order in which rewards came. Their values are in the episodes. One with no turn is the episode's own."""
UPGRADES = {
    1: f"BEGIN; {_LISTING.format(place='main')} PRAGMA user_version = 2; COMMIT;",
    2: f"BEGIN; {CHECKSUMS} {_REWARDS} PRAGMA user_version = 3; COMMIT;",
}
"""From each format to the next."""
PASSING_LISTING = _LISTING.format(place="temp")
"""For a reader of format 1, which may not change the file."""

_ARRAYS = {"prompt_tail": "<i4", "prefill": "<i4", "sampled": "<i4", "logprobs": "<f8", "versions": "<i4"}
_ARRAYS["routes"] = "<i2"
_JSON: dict[str, Any] = {
    "request": RecordedRequest,
    "reply": Message,
    "sampling": Sampling,
    "settings": EpisodeSettings,
    "outcome": Outcome,
}
_COMPRESSED = ("request", "versions", "routes")
"""With zstd. The first repeats the prompt as text, the second is mostly one number, and the third has small ones."""


def connect(address: Path | str, **options: Any) -> sqlite3.Connection:
    connection: sqlite3.Connection = sqlite3.connect(address, isolation_level=None, **options)
    connection.row_factory = sqlite3.Row
    connection.create_function("first_version", 1, _first_version, deterministic=True)
    return connection


def format_of(connection: sqlite3.Connection, path: Path) -> int:
    if (found := connection.execute("PRAGMA user_version").fetchone()[0]) not in UPGRADES:
        check_format(found, FORMAT, path)
    return int(found)


def _first_version(versions: bytes) -> int:
    return int.from_bytes(zstandard.decompress(versions)[:4], "little", signed=True)


def to_row(record: EpisodeRecord | Turn, compressor: zstandard.ZstdCompressor) -> dict[str, Any]:
    row = msgspec.structs.asdict(record)
    if isinstance(record, Turn):
        ModelInput(record.run, row.pop("media")).text_ids("The trajectory store")
        row["routes"] = row.pop("routed_experts")
        row |= {"prompt_tail": row.pop("run")[: record.prompt_length - record.shared], "sampled": record.sampled}
    for column, value in row.items():
        if column in _ARRAYS:
            row[column] = np.asarray(value, _ARRAYS[column]).tobytes()
        elif column in _JSON:
            text = msgspec.json.encode(value)
            row[column] = text if column in _COMPRESSED else text.decode()
        if column in _COMPRESSED:
            row[column] = compressor.compress(row[column])
    return row | {"checksum": checksum_of(row)}


def checksum_of(row: Mapping[str, Any]) -> int:
    """Every number counts as a float, since SQLite gives back a column's own type and not the one that was stored."""
    values = [row[column] for column in sorted(row.keys() - {"checksum", "key_hash"})]
    packed = msgspec.msgpack.encode([float(value) if isinstance(value, int) else value for value in values])
    return xxhash.xxh3_64_intdigest(packed) >> 1


def _checked(row: sqlite3.Row) -> dict[str, Any]:
    columns = dict(row)
    if columns.pop("checksum", None) not in (None, checksum_of(columns)):
        name = f"episode {row['id']}" if "id" in columns else f"turn {row['number']} of episode {row['episode']}"
        raise ValueError(f"{name} does not match its checksum")
    return columns


def episode_from(row: sqlite3.Row) -> EpisodeRecord:
    return EpisodeRecord(**decoded(_checked(row), EpisodeRecord.__struct_fields__))


def turn_from(row: sqlite3.Row) -> Turn:
    columns = _checked(row)
    fields = decoded(columns, tuple(columns))
    if len(fields["sampled"]) != len(fields["logprobs"]):
        raise ValueError(f"turn {row['number']} of {row['episode']} does not have a logprob for each token")
    run, routes = np.concatenate([fields.pop("prompt_tail"), fields.pop("sampled")]), fields.pop("routes")
    return Turn(
        run=run,
        routed_experts=routes.reshape(len(run) - (not row["shared"]), -1) if len(routes) else NO_ROUTED_EXPERTS,
        **fields,
    )


def decoded(row: sqlite3.Row | Mapping[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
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
        if isinstance(error, sqlite3.Error) and type(error) is not sqlite3.DatabaseError:  # Such as a full disk.
            raise Fault(f"The trajectory store {path} failed: {error}.") from error
        raise Fault(
            f"The trajectory store {path} is damaged: {error}. Restore it from a copy, or move it away to go on "
            "without its episodes."
        ) from error
