"""Episodes and turns as rows of a shard, each with a checksum."""

import sqlite3
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import xxhash
import zstandard

from longrein.types.episodes import EpisodeRecord, EpisodeSettings, Outcome
from longrein.types.inputs import ModelInput
from longrein.types.messages import Message
from longrein.types.turns import NO_ROUTED_EXPERTS, RecordedRequest, Sampling, Turn

_ARRAY_DTYPES = {
    "prompt_tail": "<i4",
    "prefill": "<i4",
    "sampled": "<i4",
    "logprobs": "<f8",
    "versions": "<i4",
    "routes": "<i2",
}
_JSON_TYPES: dict[str, Any] = {
    "request": RecordedRequest,
    "reply": Message,
    "sampling": Sampling,
    "settings": EpisodeSettings,
    "outcome": Outcome,
}
_BOOLEANS = ("delivered", "trimmed", "side")
_COMPRESSED = ("request", "versions", "routes")
"""The columns under zstd. They repeat the prompt as text, are mostly one number, and hold small numbers."""
_OUTSIDE_CHECKSUM = {"checksum", "key_hash"}


def episode_row(episode: EpisodeRecord, compressor: zstandard.ZstdCompressor) -> dict[str, Any]:
    """Encode an episode as a row of `episodes`, but for its `key_hash`."""
    return _encode_row(msgspec.structs.asdict(episode), compressor)


def turn_row(turn: Turn, compressor: zstandard.ZstdCompressor) -> dict[str, Any]:
    """Encode a turn as a row of `turns`. The table has no place for media, so a turn with any is refused."""
    fields = msgspec.structs.asdict(turn)
    run = ModelInput(fields.pop("run"), fields.pop("media")).text_ids("The trajectory store")
    fields["prompt_tail"] = run[: turn.prompt_length - turn.shared]
    fields["sampled"] = turn.sampled
    fields["routes"] = fields.pop("routed_experts")
    return _encode_row(fields, compressor)


def episode_from(row: sqlite3.Row) -> EpisodeRecord:
    """Decode a row of `episodes`. Damage raises `ValueError`."""
    return EpisodeRecord(**_decode_row(row, f"episode {row['id']}"))


def turn_from(row: sqlite3.Row) -> Turn:
    """Decode a row of `turns`. Damage raises `ValueError`."""
    name = f"turn {row['number']} of episode {row['episode']}"
    fields = _decode_row(row, name)
    if len(fields["sampled"]) != len(fields["logprobs"]):
        raise ValueError(f"{name} does not have a logprob for each token")
    run = np.concatenate([fields.pop("prompt_tail"), fields.pop("sampled")])
    flat_experts = fields.pop("routes")
    routed_experts = NO_ROUTED_EXPERTS
    if len(flat_experts):
        # They begin at the position before the run, if there is one, and end at the last but one.
        positions = len(run) if fields["shared"] else len(run) - 1
        routed_experts = flat_experts.reshape(positions, -1)
    return Turn(run=run, routed_experts=routed_experts, **fields)


def decode(column: str, stored: Any) -> Any:
    """Decode the stored value of one column."""
    if column in _COMPRESSED:
        stored = zstandard.decompress(stored)
    if column in _ARRAY_DTYPES:
        return np.frombuffer(stored, _ARRAY_DTYPES[column])
    if column in _JSON_TYPES:
        return msgspec.json.decode(stored, type=_JSON_TYPES[column])
    if column in _BOOLEANS:
        return bool(stored)
    return stored


def checksum_of(row: Mapping[str, Any]) -> int:
    """Compute a row's checksum from its stored values."""
    values = [row[column] for column in sorted(row.keys() - _OUTSIDE_CHECKSUM)]
    # Every number counts as a float, since SQLite gives back a column's own type and not the one that was stored.
    packed = msgspec.msgpack.encode([float(value) if isinstance(value, int) else value for value in values])
    return xxhash.xxh3_64_intdigest(packed) >> 1  # SQLite's integers are signed.


def _encode_row(fields: dict[str, Any], compressor: zstandard.ZstdCompressor) -> dict[str, Any]:
    row = {}
    for column, value in fields.items():
        if column in _ARRAY_DTYPES:
            value = np.asarray(value, _ARRAY_DTYPES[column]).tobytes()
        elif column in _JSON_TYPES:
            value = msgspec.json.encode(value)
        if column in _COMPRESSED:
            value = compressor.compress(value)
        elif column in _JSON_TYPES:
            value = value.decode()  # As text, which SQLite's JSON functions can read.
        row[column] = value
    row["checksum"] = checksum_of(row)
    return row


def _decode_row(row: sqlite3.Row, name: str) -> dict[str, Any]:
    columns = dict(row)
    checksum = columns.get("checksum")
    if checksum is not None and checksum != checksum_of(columns):
        raise ValueError(f"{name} does not match its checksum")
    return {column: decode(column, stored) for column, stored in columns.items() if column not in _OUTSIDE_CHECKSUM}
