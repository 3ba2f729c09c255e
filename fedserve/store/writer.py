"""Changes a stored run. The caller holds the state directory's lock.

A round's files are written under new names and synced; one SQLite transaction then makes them part
of the run. A crash before it leaves files that nothing refers to, which the next start removes.
"""

import json
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from fedserve.errors import StateError
from fedserve.history import RoundRecord
from fedserve.store.blobs import Arrays, DamagedFile, checksum, read_checked
from fedserve.store.directory import DATABASE
from fedserve.store.disk import Disk
from fedserve.store.reader import FORMAT_VERSION, Checkpoint, RunReader

_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rounds (number INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE checkpoints (round INTEGER PRIMARY KEY, version INTEGER NOT NULL, notes TEXT NOT NULL);
CREATE TABLE blobs (
    key TEXT NOT NULL, round INTEGER NOT NULL, superseded INTEGER,
    file TEXT NOT NULL, checksum TEXT NOT NULL, PRIMARY KEY (key, round)
);
CREATE INDEX blobs_by_end ON blobs (superseded);
PRAGMA journal_mode = WAL;
"""

StagedFile = tuple[str, str, str]
"""Key, file name and checksum of a blob that is on disk but not yet part of the run."""


def _progress_at(number: int) -> dict[str, Any]:
    return {"number": number, "open": False, "assignments": []}


class RunWriter(RunReader):
    def __init__(self, folder: Path, disk: Disk | None = None) -> None:
        super().__init__(folder)
        self._disk = disk or Disk()

    @classmethod
    def create(
        cls, folder: Path, facts: Mapping[str, Any], blobs: Mapping[str, Arrays], disk: Disk
    ) -> Self:
        """Builds the run aside and moves it in, so that it exists whole or not at all."""
        if folder.exists():
            raise StateError(
                f"{folder} has lost its {DATABASE}; restore it or move the folder away"
            )
        draft = folder.parent.parent / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        (draft / "checkpoints").mkdir(parents=True)
        with closing(sqlite3.connect(draft / DATABASE)) as database:
            database.executescript(_SCHEMA)
        with cls(draft, disk) as writer:
            staged = writer.stage(0, blobs)
            with writer._transaction():
                writer._set({**facts, "progress": _progress_at(0), "notes": {}})
                writer._add_checkpoint(Checkpoint(0, 0, {}), staged)
        disk.sync(draft)
        folder.parent.mkdir(exist_ok=True)
        disk.rename(draft, folder)
        for parent in folder.absolute().parents[:3]:
            disk.sync(parent)
        return cls(folder, disk)

    @contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[None]:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._disk.commit(self._db)
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def _set(self, facts: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in facts.items()]
        self._db.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)

    def set_facts(self, **facts: Any) -> None:
        with self._transaction():
            self._set(facts)

    def save_progress(self, progress: Mapping[str, Any]) -> None:
        """Survives a crash without a sync. A power cut may lose it: the round then opens anew."""
        with self._transaction(durable=False):
            self._set({"progress": progress})

    def stage(self, number: int, blobs: Mapping[str, Arrays]) -> list[StagedFile]:
        staged = []
        for position, (key, arrays) in enumerate(blobs.items()):
            name = f"{number:08d}-{key.partition('/')[0]}-{position}.safetensors"
            self._disk.write(self.files / name, arrays, {"fedserve_format": str(FORMAT_VERSION)})
            staged.append((key, name, checksum(arrays)))
        for _, name, _ in staged:
            self._disk.sync(self.files / name)
        self._disk.sync(self.files)
        return staged

    def commit(
        self,
        record: RoundRecord,
        progress: Mapping[str, Any],
        checkpoint: Checkpoint,
        staged: list[StagedFile],
        keep: int,
    ) -> None:
        with self._transaction():
            self._add_round(record, progress, checkpoint.notes)
            self._add_checkpoint(checkpoint, staged)
            oldest = self.kept_rounds()[-keep:][0]
            self._db.execute("DELETE FROM checkpoints WHERE round < ?", (oldest,))
            unused = self._take_files("superseded <= ?", oldest)
        for name in unused:
            with suppress(OSError):  # the round stands; the next start removes the file
                self._disk.remove(self.files / name)

    def abandon(self, record: RoundRecord, progress: Mapping[str, Any], notes: Any) -> None:
        with self._transaction():
            self._add_round(record, progress, notes)

    def _add_round(self, record: RoundRecord, progress: Mapping[str, Any], notes: Any) -> None:
        self._db.execute("INSERT INTO rounds VALUES (?, ?)", (record.number, record.to_json()))
        self._set({"progress": progress, "notes": notes})

    def _add_checkpoint(self, checkpoint: Checkpoint, staged: list[StagedFile]) -> None:
        number = checkpoint.round
        self._db.execute(
            "INSERT INTO checkpoints VALUES (?, ?, ?)",
            (number, checkpoint.version, json.dumps(checkpoint.notes)),
        )
        for key, name, digest in staged:
            self._db.execute(
                "UPDATE blobs SET superseded = ? WHERE key = ? AND superseded IS NULL",
                (number, key),
            )
            self._db.execute(
                "INSERT INTO blobs VALUES (?, ?, NULL, ?, ?)", (key, number, name, digest)
            )

    def _take_files(self, condition: str, number: int) -> list[str]:
        rows = self._db.execute(f"SELECT file FROM blobs WHERE {condition}", (number,)).fetchall()
        self._db.execute(f"DELETE FROM blobs WHERE {condition}", (number,))
        return [name for (name,) in rows]

    def _verify(self, number: int) -> None:
        live = "round <= ?1 AND (superseded IS NULL OR superseded > ?1)"
        query = f"SELECT file, checksum FROM blobs WHERE {live}"
        for name, digest in self._db.execute(query, (number,)).fetchall():
            read_checked(self.files / name, digest)

    def rollback(self, number: int, reason: str) -> None:
        """Later rounds stay in the history, marked; their files move to `rolled-back`."""
        checkpoint = self.checkpoint(number)
        self._verify(number)
        with self._transaction():
            for record in list(self.history(after=number)):
                if record.status == "committed":
                    record.status, record.reason = "rolled-back", reason
                    self._db.execute(
                        "UPDATE rounds SET record = ? WHERE number = ?",
                        (record.to_json(), record.number),
                    )
            self._db.execute("DELETE FROM checkpoints WHERE round > ?", (number,))
            self._db.execute("UPDATE blobs SET superseded = NULL WHERE superseded > ?", (number,))
            undone = self._take_files("round > ?", number)
            progress = _progress_at(self.fact("progress")["number"])
            self._set({"progress": progress, "notes": checkpoint.notes})
        aside = self.folder / "rolled-back"
        aside.mkdir(exist_ok=True)
        for name in undone:
            with suppress(FileNotFoundError):
                self._disk.rename(self.files / name, aside / name)

    def recover(self) -> str | None:
        """Checks the run and clears a crash's leftovers. Says so if damage forced a rollback."""
        (verdict,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise StateError(f"{self.folder / DATABASE} is damaged; restore it from a backup")
        damage = None
        for number in reversed(self.kept_rounds()):
            try:
                self._verify(number)
                break
            except DamagedFile as error:
                damage = damage or str(error)
        else:
            raise StateError(f"{damage}, and no kept round is whole; restore it from a backup")
        if damage:
            self.rollback(number, damage)
        in_use = {name for (name,) in self._db.execute("SELECT file FROM blobs")}
        for path in self.files.iterdir():
            if path.name not in in_use:
                self._disk.remove(path)
        return damage and f"{damage}; the run went back to round {number}"
