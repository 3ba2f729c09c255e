"""A run's SQLite file. SQLite has no checksums of its own, so every row is covered by one."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import xxhash

from fedserve.errors import StateError

FORMAT_VERSION = 1

Table = Literal["facts", "rounds", "checkpoints"]
Key = str | int

_SCHEMA = f"""
BEGIN;
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE rounds (key INTEGER PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE checkpoints (key INTEGER PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE blobs (
    key TEXT NOT NULL, round INTEGER NOT NULL, superseded INTEGER,
    file TEXT NOT NULL, checksum TEXT NOT NULL, PRIMARY KEY (key, round)
);
CREATE INDEX blobs_by_end ON blobs (superseded);
COMMIT;
PRAGMA journal_mode = WAL;
"""
_CACHE_KIB = 256  # history is written once and seldom read, and would fill any cache
_SIGNS_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def create_database(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(_SCHEMA)


def _row_checksum(key: Key, text: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{key}\0{text}".encode())


class Database:
    """Damage raises `StateError`. Trouble that may pass, such as a full disk, is left as it is."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        # Even a reader makes files beside the database, unless told that nothing can change it.
        frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
        address = f"{path.as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
        try:
            self.connection = sqlite3.connect(
                address, uri=True, timeout=60, isolation_level=None, check_same_thread=False
            )
            self.connection.text_factory = lambda data: data.decode(errors="replace")
            try:
                self._check_format()
                self.run(f"PRAGMA cache_size = -{_CACHE_KIB}")
            except BaseException:
                self.connection.close()
                raise
        except sqlite3.Error as error:
            raise StateError(f"cannot open {path}: {error}") from error

    def _check_format(self) -> None:
        [(found,)] = self.run("PRAGMA user_version")
        if found > FORMAT_VERSION:
            raise StateError(
                f"{self.path} has format {found}, but this release reads up to {FORMAT_VERSION}; "
                "upgrade fedserve"
            )
        if found != FORMAT_VERSION:
            raise self.damaged("it has no format version")

    def damaged(self, sign: str) -> StateError:
        return StateError(f"{self.path} is damaged ({sign}); restore the run from a backup")

    def run(self, statement: str, *values: object) -> list[Any]:
        try:
            return self.connection.execute(statement, values).fetchall()
        except UnicodeDecodeError as error:  # SQLite's message quotes the damaged bytes
            raise self.damaged("its schema is unreadable") from error
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _SIGNS_OF_DAMAGE:
                raise self.damaged(" ".join(str(error).split())) from error
            raise

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """The queries inside see one state, whatever a server commits meanwhile."""
        self.run("SAVEPOINT snapshot")
        try:
            yield
        finally:
            if self.connection.in_transaction:
                self.run("RELEASE snapshot")

    def select(self, table: Table, clause: str, *values: object) -> list[tuple[Any, Any]]:
        """Keys and checked values."""
        rows = self.run(f"SELECT key, value, checksum FROM {table} {clause}", *values)
        for key, text, checksum in rows:
            if _row_checksum(key, text) != checksum:
                raise self.damaged(f"row {key!r} of {table} does not match its checksum")
        return [(key, json.loads(text)) for key, text, _ in rows]

    def first_mismatch(self, table: Table) -> Key | None:
        """The key of the first row that fails its checksum."""
        rows = self.connection.execute(f"SELECT key, value, checksum FROM {table}")
        return next((key for key, text, given in rows if _row_checksum(key, text) != given), None)

    def put(self, table: Table, key: Key, text: str) -> None:
        statement = f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)"
        self.run(statement, key, text, _row_checksum(key, text))

    def put_facts(self, facts: Mapping[str, Any]) -> None:
        for key, value in facts.items():
            self.put("facts", key, json.dumps(value))
