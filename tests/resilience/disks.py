"""File layers that fail, and that forget what was not synced."""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedserve.store.directory import DATABASE
from fedserve.store.disk import Disk

_SYNCHRONOUS_FULL = 2


class ForgetfulDisk(Disk):
    """Keeps track of what a power cut would leave under `root`, and really syncs nothing.

    A file's content lasts once the file is synced, and its name once its folder is. A transaction
    lasts if SQLite was told to sync it.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: set[Path] = set()
        self._content: dict[Path, bytes] = {}
        self._unsynced_databases: dict[Path, bytes] = {}

    def write(self, path: Path, *arguments: Any) -> None:
        self._forget(path)
        super().write(path, *arguments)

    def sync(self, path: Path) -> None:
        if not path.is_dir():
            self._content[path] = path.read_bytes()
        elif path.is_relative_to(self.root):
            self._names.update(path.iterdir())

    def rename(self, source: Path, target: Path) -> None:
        super().rename(source, target)

        def moved(path: Path) -> Path:
            return target / path.relative_to(source) if path.is_relative_to(source) else path

        self._names = {moved(path) for path in self._names - {source}}
        self._content = {moved(path): data for path, data in self._content.items()}
        self._unsynced_databases = {moved(p): d for p, d in self._unsynced_databases.items()}

    def remove(self, path: Path) -> None:
        self._forget(path)
        super().remove(path)

    def _forget(self, path: Path) -> None:
        self._names.discard(path)
        self._content.pop(path, None)

    def commit(self, database: sqlite3.Connection) -> None:
        super().commit(database)
        path = Path(database.execute("PRAGMA database_list").fetchone()[2])
        self._unsynced_databases[path] = database.serialize()
        if database.execute("PRAGMA synchronous").fetchone()[0] >= _SYNCHRONOUS_FULL:
            self._content[path] = self._unsynced_databases[path]

    def cut_power(self, image: Path, lucky: Callable[[], bool]) -> None:
        """Builds what is left in `image`. `lucky` says if an unsynced change got through anyway."""
        self._copy(self.root, image, lucky)

    def _copy(self, folder: Path, image: Path, lucky: Callable[[], bool]) -> None:
        image.mkdir()
        for path in sorted(folder.iterdir()):
            if path.name.startswith(f"{DATABASE}-") or not (path in self._names or lucky()):
                continue
            if path.is_dir():
                self._copy(path, image / path.name, lucky)
            elif lucky():
                latest = self._unsynced_databases.get(path) or path.read_bytes()
                (image / path.name).write_bytes(latest)
            else:
                (image / path.name).write_bytes(self._content.get(path, b""))


class FaultyDisk(Disk):
    """Passes operations on to `below`, but fails the one numbered `at`.

    A `late` fault comes after the operation took effect; a write is then left half done.
    """

    def __init__(
        self,
        below: Disk,
        at: int | None = None,
        late: bool = False,
        after_each: Callable[[], None] = lambda: None,
    ) -> None:
        self._below, self._at, self._late, self._after_each = below, at, late, after_each
        self.operations: list[str] = []

    @contextmanager
    def _operation(self, kind: str, torn: Path | None = None) -> Iterator[None]:
        fails = len(self.operations) == self._at
        self.operations.append(kind)
        if not fails or self._late:
            yield
            self._after_each()
        if fails:
            if torn and self._late:
                os.truncate(torn, torn.stat().st_size // 2)
            if kind == "commit":
                raise sqlite3.OperationalError("disk I/O error (injected)")
            raise OSError(errno.EIO, "Input/output error (injected)")

    def write(self, path: Path, *arguments: Any) -> None:
        with self._operation("write", torn=path):
            self._below.write(path, *arguments)

    def sync(self, path: Path) -> None:
        with self._operation("sync"):
            self._below.sync(path)

    def rename(self, source: Path, target: Path) -> None:
        with self._operation("rename"):
            self._below.rename(source, target)

    def remove(self, path: Path) -> None:
        with self._operation("remove"):
            self._below.remove(path)

    def commit(self, database: sqlite3.Connection) -> None:
        with self._operation("commit"):
            self._below.commit(database)
