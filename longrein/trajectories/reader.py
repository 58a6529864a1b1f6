"""Reading a set of shards, live or finished."""

import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from longrein.core.episodes import Episode
from longrein.core.files import check_format
from longrein.trajectories import schema
from longrein.trajectories.tree import TokenTree


class Trajectories:
    def __init__(self, shards: Iterable[Path]) -> None:
        self._shards: dict[Path, sqlite3.Connection] = {}
        for path in shards:
            with schema.storage_errors(path):
                connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
                connection.row_factory = sqlite3.Row
                self._shards[path] = connection
                check_format(connection.execute("PRAGMA user_version").fetchone()[0], schema.FORMAT, path)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        return cls(sorted(folder.glob("*.sqlite")))

    def episodes(self) -> Iterator[Episode]:
        """Shard by shard, oldest first."""
        for path, connection in self._shards.items():
            with schema.storage_errors(path):
                for row in connection.execute("SELECT * FROM episodes ORDER BY rowid"):
                    yield schema.episode_from(row)

    def episode(self, episode_id: str) -> Episode | None:
        for path, connection in self._shards.items():
            with schema.storage_errors(path):
                for row in connection.execute("SELECT * FROM episodes WHERE id = ?", [episode_id]).fetchall():
                    return schema.episode_from(row)
        return None

    def tree(self, episode_id: str) -> TokenTree:
        for path, connection in self._shards.items():
            with schema.storage_errors(path):
                query = "SELECT * FROM turns WHERE episode = ? ORDER BY number"
                if rows := connection.execute(query, [episode_id]).fetchall():
                    return TokenTree(map(schema.turn_from, rows))
        return TokenTree()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._shards.values():
            connection.close()
