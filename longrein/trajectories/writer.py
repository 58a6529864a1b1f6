"""A gateway's own shard. Writes go through one thread, in order, so the event loop never waits for a disk."""

import asyncio
import itertools
import json
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import zstandard

from longrein.trajectories import schema
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import EpisodeRecord, SampleRef
from longrein.types.turns import Turn

T = TypeVar("T")
_DROP_AT_ONCE = 16
_RELIST_ONE = f"{schema.RELIST} WHERE id = :id"


@dataclass(frozen=True)
class Reward:
    """A reward that a gateway has accepted."""

    number: int
    """Its place in the order in which they came, from 1."""
    episode: EpisodeRecord
    member: SampleRef
    received: float


class TrajectoryWriter:
    """Each write is committed when its future is done, and then survives `kill -9`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)  # SQLite gives its other files the same mode.
        with schema.storage_errors(path):
            self._db = schema.connect(path, check_same_thread=False)
            if not self._db.execute("PRAGMA user_version").fetchone()[0]:
                self._db.executescript("PRAGMA auto_vacuum = INCREMENTAL;" + schema.TABLES)
            for older in range(schema.format_of(self._db, path), schema.FORMAT):
                self._db.executescript(schema.UPGRADES[older])
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            self._db.execute("PRAGMA journal_size_limit = 4194304")
        self._thread = ThreadPoolExecutor(1, "shard")
        self._compressor = zstandard.ZstdCompressor(level=1)

    def unfinished(self) -> list[tuple[EpisodeRecord, str | None]]:
        """The episodes that a stopped gateway left, each with the hash of its key."""
        with schema.storage_errors(self.path):
            rows = self._db.execute("SELECT * FROM episodes WHERE status IN ('open', 'closed') ORDER BY opened")
            return [(schema.episode_from(row), row["key_hash"]) for row in rows]

    @property
    def rewards_ever(self) -> int:
        """How many rewards it has stored, those of deleted episodes too."""
        return int(self._db.execute("SELECT ifnull(max(seq), 0) FROM sqlite_sequence").fetchone()[0])

    def add_episode(self, episode: EpisodeRecord, key_hash: str | None) -> asyncio.Future[None]:
        row = schema.to_row(episode, self._compressor) | {"key_hash": key_hash}
        return self._write_episode(_insert("episodes", row), row)

    def update_episode(self, episode: EpisodeRecord, rewarded: Sequence[SampleRef] = ()) -> asyncio.Future[None]:
        """`rewarded` are the parts of it that have just got their rewards, which are stored with it or not at all."""
        statement = """
            UPDATE episodes SET settings = :settings, status = :status, outcome = :outcome, ended = :ended,
                checksum = :checksum
            WHERE id = :id
        """
        return self._write_episode(statement, schema.to_row(episode, self._compressor), rewarded)

    def rewards(self, after: int, also: Collection[int] = ()) -> asyncio.Future[list[Reward]]:
        """The rewards that came after the one with this number, and those with the numbers in `also`, in order."""

        def run() -> list[Reward]:
            query = "SELECT * FROM rewards WHERE number > ? OR number IN (SELECT value FROM json_each(?))"
            rewards = []
            for number, episode_id, turn, received in self._db.execute(query, [after, json.dumps(list(also))]):
                row = self._db.execute("SELECT * FROM episodes WHERE id = ?", [episode_id]).fetchone()
                member = SampleRef(episode_id, "rest" if turn is None else turn)
                rewards.append(Reward(number, schema.episode_from(row), member, received))
            return sorted(rewards, key=lambda reward: reward.number)

        return self._in_order(run)

    def add_turn(self, turn: Turn) -> asyncio.Future[None]:
        row = schema.to_row(turn, self._compressor)
        return self._write(_insert("turns", row), row)

    def mark_undelivered(self, turn: Turn) -> asyncio.Future[None]:
        def run() -> None:
            which, values = "episode = ? AND number = ?", [turn.episode, turn.number]
            for row in self._db.execute(f"SELECT * FROM turns WHERE {which}", values).fetchall():
                checksum = schema.checksum_of(dict(row) | {"delivered": 0})
                self._db.execute(f"UPDATE turns SET delivered = 0, checksum = ? WHERE {which}", [checksum, *values])

        return self._in_order(run)

    async def drop_oldest(self, max_bytes: int, opened_before: float, spared: Collection[str]) -> int:
        """Deletes a few of the oldest episodes if the shard is too large, and says how many. Writes go on between."""

        def run() -> int:
            dropped = 0
            query = "SELECT id FROM episodes WHERE opened < ? ORDER BY rowid LIMIT ?"
            for (episode_id,) in self._db.execute(query, [opened_before, len(spared) + _DROP_AT_ONCE]).fetchall():
                if self._size() <= max_bytes or dropped == _DROP_AT_ONCE:
                    break
                if episode_id not in spared:
                    self._delete(episode_id)
                    dropped += 1
            if dropped:
                self._db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE);")
            return dropped

        return await self._in_order(run)

    def ended_before(self, moment: float) -> asyncio.Future[list[str]]:
        query = "SELECT id FROM listing WHERE ended <= ?"
        return self._in_order(lambda: [row[0] for row in self._db.execute(query, [moment])])

    def pack(self, ids: Collection[str]) -> asyncio.Future[bytes]:
        """A shard of those episodes, to send to another machine. It has format 1, as it needs no listing."""

        def run() -> bytes:
            with closing(sqlite3.connect(":memory:", isolation_level=None)) as parcel:
                parcel.executescript(schema.TABLES + schema.CHECKSUMS)
                with _transaction(parcel):
                    _copy(self._db, parcel, ids)
                return parcel.serialize()

        return self._in_order(run)

    def unpack(self, packed: bytes) -> asyncio.Future[None]:
        """An episode that comes twice is kept once."""

        def run() -> None:
            with closing(sqlite3.connect(":memory:")) as parcel:
                parcel.deserialize(packed)
                ids = [row[0] for row in parcel.execute("SELECT id FROM episodes")]
                with _transaction(self._db):
                    _copy(parcel, self._db, ids)
                    self._db.executemany(_RELIST_ONE, ({"id": episode_id} for episode_id in ids))

        return self._in_order(run)

    def delete(self, ids: Collection[str]) -> asyncio.Future[Any]:
        return self._in_order(lambda: list(map(self._delete, ids)))

    async def read(self, reading: Callable[[Trajectories], T]) -> T:
        """Runs off the event loop, and sees every write that was asked for before it."""

        def run() -> T:
            with Trajectories([self.path]) as trajectories:
                return reading(trajectories)

        await self._in_order(lambda: None)
        return await asyncio.to_thread(run)

    def _delete(self, episode_id: str) -> None:
        with _transaction(self._db):
            self._db.execute("DELETE FROM listing WHERE id = ?", [episode_id])
            self._db.execute("DELETE FROM rewards WHERE episode = ?", [episode_id])
            self._db.execute("DELETE FROM turns WHERE episode = ?", [episode_id])
            self._db.execute("DELETE FROM episodes WHERE id = ?", [episode_id])

    def _write_episode(
        self, statement: str, row: dict[str, Any], rewarded: Sequence[SampleRef] = ()
    ) -> asyncio.Future[None]:
        def run() -> None:
            with _transaction(self._db):
                self._db.execute(statement, row)
                self._db.execute(_RELIST_ONE, row)
                for member in rewarded:
                    turn = member.turn if isinstance(member.turn, int) else None
                    self._db.execute("INSERT INTO rewards VALUES (NULL, ?, ?, ?)", [member.episode, turn, time.time()])

        return self._in_order(run)

    def _write(self, statement: str, values: dict[str, Any]) -> asyncio.Future[Any]:
        return self._in_order(lambda: self._db.execute(statement, values).fetchall())

    def _in_order(self, work: Callable[[], T]) -> asyncio.Future[T]:
        def run() -> T:
            with schema.storage_errors(self.path):
                return work()

        # Shielded, because a later row may rest on this one even if its caller has gone.
        return asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, run))

    def _size(self) -> int:
        pages, free, size = (
            self._db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._db.close()


def _insert(table: str, row: dict[str, Any]) -> str:
    return f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})"


def _transaction(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Begins one. As a context manager, a connection commits or rolls back."""
    connection.execute("BEGIN")
    return connection


def _copy(source: sqlite3.Connection, target: sqlite3.Connection, ids: Collection[str]) -> None:
    for episode_id, (table, column) in itertools.product(ids, {"episodes": "id", "turns": "episode"}.items()):
        for row in source.execute(f"SELECT * FROM {table} WHERE {column} = ?", [episode_id]):
            target.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", tuple(row))
