"""A run's SQLite file. SQLite has no checksums of its own, so every row is covered by one."""

import json
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import xxhash

from fedserve.errors import DiskError, StateError
from fedserve.files import fingerprint

FORMAT_VERSION = 2

Table = Literal["facts", "rounds", "checkpoints", "receipts"]
Key = str | int

RECEIPTS_TABLE = (
    "CREATE TABLE receipts (key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL)"
)
_SCHEMA = f"""
BEGIN;
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE rounds (key INTEGER PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE checkpoints (key INTEGER PRIMARY KEY, value TEXT NOT NULL, checksum TEXT NOT NULL);
{RECEIPTS_TABLE};
CREATE TABLE blobs (
    key TEXT NOT NULL, round INTEGER NOT NULL, superseded INTEGER,
    file TEXT NOT NULL, checksum TEXT NOT NULL, PRIMARY KEY (key, round)
);
CREATE INDEX blobs_by_end ON blobs (superseded);
COMMIT;
PRAGMA journal_mode = WAL;
"""
_CACHE_KIB = 256  # history is written once and seldom read, and would fill any cache
_READERS_SECONDS = 5
_SIGNS_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def create_database(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(_SCHEMA)


@contextmanager
def disk_errors(place: Path) -> Iterator[None]:
    """Around the store's own work, so that a task's missing file is not taken for a full disk."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        no_room = getattr(error, "sqlite_errorname", "") == "SQLITE_IOERR_SHMSIZE"
        cause = "the disk is full" if no_room else error  # SQLite says only "I/O error"
        raise DiskError(f"cannot use {place}: {cause}") from error
    except sqlite3.DatabaseError as error:
        raise StateError(f"cannot use {place}: {error}") from error


def _row_checksum(key: Key, text: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{key}\0{text}".encode())


class Database:
    """Changes no file, and needs no space, until `start_writing`.

    A connection that may write copies the log into the database when it closes, and deletes the
    log, with whatever lay behind a damaged frame. Damage raises `StateError`. Trouble that may
    pass, such as a full disk, is left as it is.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._log, self._index = (Path(f"{self.path}-{ending}") for ending in ("wal", "shm"))
        self._opened = ExitStack()
        self._unlocked_at: object = None
        """How the files looked when they were opened, if SQLite takes no locks on them."""
        self.writing = False
        self._open()

    def close(self) -> None:
        self._opened.close()

    def start_writing(self) -> None:
        """One process's connections share the log's index, which is read-only if a reader's came
        first. It stays so until that reader, such as the dashboard's, has closed."""
        if self.writing:
            return
        self.writing, patience = True, time.monotonic() + _READERS_SECONDS
        self._open()
        while not self._can_write() and time.monotonic() < patience:
            self.close()
            time.sleep(0.02)
            self._open()

    def _can_write(self) -> bool:
        try:
            self.connection.executescript("BEGIN IMMEDIATE; ROLLBACK")
        except sqlite3.DatabaseError as error:  # any other, the write itself will meet
            return bool(error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY)
        return True

    def _open(self) -> None:
        looks = self._looks()
        try:
            self._connect(looks)
        except StateError:
            if self.writing or looks == self._looks():
                raise
            self._connect(self._looks())  # a server started or stopped at that very moment

    def _connect(self, looks: object) -> None:
        self.close()
        self._unlocked_at = None
        with disk_errors(self.path), ExitStack() as stack:
            if self.path.stat().st_size == 0:  # SQLite would delete its log
                raise self.damaged("it is empty")
            path, options = self.path, "mode=ro&readonly_shm=1"
            if self.writing:
                options = "mode=rw"
            elif not self._log.exists():
                options = "immutable=1"
            elif not self._index.exists():  # which SQLite must be able to make
                scratch = stack.enter_context(TemporaryDirectory(prefix="fedserve-"))
                shutil.copy(self._log, scratch)
                path, options = Path(shutil.copy(self.path, scratch)), "mode=ro"
            self.connection = sqlite3.connect(
                f"{path.as_uri()}?{options}",
                uri=True,
                timeout=60,
                isolation_level=None,
                check_same_thread=False,
            )
            stack.callback(self.connection.close)
            self.connection.text_factory = lambda data: data.decode(errors="replace")
            self._check_format()
            for pragma in (f"cache_size = -{_CACHE_KIB}", "fullfsync = ON", "temp_store = MEMORY"):
                self.run(f"PRAGMA {pragma}")
            self._unlocked_at = looks if options in ("immutable=1", "mode=ro") else None
            self._opened = stack.pop_all()

    def _looks(self) -> object:
        return fingerprint(self.path), fingerprint(self._log)

    def _keep_up(self) -> None:
        """A server may have started since the files were opened without locks."""
        if self._unlocked_at and self._unlocked_at != self._looks():
            self._open()

    def _check_format(self) -> None:
        [(found,)] = self.run("PRAGMA user_version")
        if found > FORMAT_VERSION:
            raise StateError(
                f"{self.path} has format {found}, but this release reads up to {FORMAT_VERSION}; "
                "upgrade fedserve"
            )
        if found < 1:
            raise self.damaged("it has no format version")
        self.version: int = found

    def damaged(self, sign: str) -> StateError:
        return StateError(f"{self.path} is damaged ({sign}); restore the run from a backup")

    def run(self, statement: str, *values: object) -> list[Any]:
        if not self.connection.in_transaction:
            self._keep_up()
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
