"""A gateway's own shard. Writes go through one thread, in order, so the event loop never waits for a disk."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from longrein.core.episodes import Episode
from longrein.core.files import check_format
from longrein.core.turns import Turn
from longrein.trajectories import schema
from longrein.trajectories.reader import Trajectories

T = TypeVar("T")


class Shard:
    """Each write is committed when its future is done, and then survives `kill -9`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with schema.storage_errors(path):
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            if found := self._db.execute("PRAGMA user_version").fetchone()[0]:
                check_format(found, schema.FORMAT, path)
            else:
                self._db.executescript("PRAGMA auto_vacuum = INCREMENTAL;" + schema.TABLES)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        self._thread = ThreadPoolExecutor(1, "shard")

    def unfinished(self) -> list[tuple[Episode, str | None]]:
        """The episodes that a stopped gateway left, each with the hash of its key."""
        rows = self._db.execute("SELECT * FROM episodes WHERE status IN ('open', 'closed') ORDER BY opened")
        return [(schema.episode_from(row), row["key_hash"]) for row in rows]

    def add_episode(self, episode: Episode, key_hash: str | None) -> asyncio.Future[None]:
        return self._insert("episodes", schema.to_row(episode) | {"key_hash": key_hash})

    def update_episode(self, episode: Episode) -> asyncio.Future[None]:
        statement = "UPDATE episodes SET status = :status, outcome = :outcome, ended = :ended WHERE id = :id"
        return self._write(statement, schema.to_row(episode))

    def add_turn(self, turn: Turn) -> asyncio.Future[None]:
        return self._insert("turns", schema.to_row(turn))

    def mark_undelivered(self, turn: Turn) -> asyncio.Future[None]:
        statement = "UPDATE turns SET delivered = 0 WHERE episode = :episode AND number = :number"
        return self._write(statement, {"episode": turn.episode, "number": turn.number})

    async def read(self, reading: Callable[[Trajectories], T]) -> T:
        """Runs off the event loop, and sees every write that was asked for before it."""

        def run() -> T:
            with Trajectories([self.path]) as trajectories:
                return reading(trajectories)

        await self._write("SELECT 1", {})
        return await asyncio.to_thread(run)

    def _insert(self, table: str, row: dict[str, Any]) -> asyncio.Future[None]:
        return self._write(f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)

    def _write(self, statement: str, values: dict[str, Any]) -> asyncio.Future[None]:
        def run() -> None:
            with schema.storage_errors(self.path):
                self._db.execute(statement, values).fetchall()

        # Shielded, because a later row may rest on this one even if its caller has gone.
        return asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, run))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._db.close()
