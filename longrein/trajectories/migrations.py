"""Bringing a shard that an earlier release wrote to the current format. Nothing else knows of the older ones."""

import sqlite3
from contextlib import closing
from pathlib import Path

from longrein.runtime.files import check_format
from longrein.trajectories import schema

_MIGRATIONS = {
    1: f"{schema.LISTING} {schema.RELIST};",
    2: f"ALTER TABLE episodes ADD checksum INTEGER; ALTER TABLE turns ADD checksum INTEGER; {schema.REWARDS}",
}
"""The statements that take a shard from each format to the next."""
_OLDEST_READ_IN_PLACE = 2
"""A reader needs nothing that later formats have added, so it is spared copying a shard of this format."""


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Change a shard to the current format. Each step is one transaction, so an interrupted one leaves no trace."""
    for older in range(_known_format(connection, path), schema.FORMAT):
        connection.executescript(f"BEGIN; {_MIGRATIONS[older]} PRAGMA user_version = {older + 1}; COMMIT;")


def readable(connection: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    """Return a connection through which a shard can be read as a current one, with no change to its file.

    That is the given one, or else one to a migrated temporary copy. In that case the given one is closed.
    """
    if _known_format(connection, path) >= _OLDEST_READ_IN_PLACE:
        return connection
    copy = schema.connect("")  # SQLite deletes a database with no name when it is closed.
    with closing(connection):
        connection.backup(copy)
    migrate(copy, path)
    return copy


def _known_format(connection: sqlite3.Connection, path: Path) -> int:
    """Read a shard's format, and refuse one that is neither current nor can be migrated."""
    stored = schema.stored_format(connection)
    if stored not in _MIGRATIONS:
        check_format(stored, schema.FORMAT, path)
    return stored
