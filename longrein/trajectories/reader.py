"""Reading a set of shards, live or finished."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from longrein.trajectories import schema
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord


class Trajectories:
    def __init__(self, shards: Iterable[Path], *, briefly: bool = False) -> None:
        """SQLite's readers leave files beside a shard, in case a writer comes. One that reads `briefly` leaves none."""
        self._shards: dict[Path, sqlite3.Connection] = {}
        self._unlisted: set[Path] = set()
        for path in shards:
            with schema.storage_errors(path):
                at_rest = not Path(f"{path.resolve()}-wal").exists()
                immutable = at_rest and (briefly or not os.access(path.parent, os.W_OK))
                address = f"{path.resolve().as_uri()}?mode=ro&immutable={immutable:d}"
                self._shards[path] = schema.connect(address, uri=True)
                if schema.format_of(self._shards[path], path) == 1:
                    self._unlisted.add(path)

    @classmethod
    def in_folder(cls, folder: Path, *, briefly: bool = False) -> Self:
        return cls(sorted(folder.glob("*.sqlite")), briefly=briefly)

    def episodes(self) -> Iterator[EpisodeRecord]:
        """Shard by shard, oldest first."""
        for path, connection in self._shards.items():
            with schema.storage_errors(path):
                for row in connection.execute("SELECT * FROM episodes ORDER BY rowid"):
                    yield schema.episode_from(row)

    def episode(self, episode_id: str) -> EpisodeRecord | None:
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

    def select(self, query: str, values: Mapping[str, object]) -> list[sqlite3.Row]:
        """The rows of each shard in turn. The query may use the listing."""
        rows = []
        for path, connection in self._shards.items():
            with schema.storage_errors(path):
                if path in self._unlisted:
                    connection.executescript(schema.PASSING_LISTING)
                    self._unlisted.remove(path)
                rows += connection.execute(query, values).fetchall()
        return rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._shards.values():
            connection.close()
