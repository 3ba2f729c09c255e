"""Changes a stored run. The caller holds the state directory's lock.

A round's files are written under new names and synced; one SQLite transaction then makes them part
of the run. A crash before it leaves files that nothing refers to, which the next start removes.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from fedserve.errors import StateError
from fedserve.history import RoundRecord
from fedserve.store.blobs import Arrays, DamagedFile, checksum
from fedserve.store.database import FORMAT_VERSION, create_database
from fedserve.store.directory import DATABASE
from fedserve.store.disk import Disk
from fedserve.store.reader import Checkpoint, RunReader, StoredFile, manifest

_FILE_NAME = re.compile(r"(\d{8,})-\w+-\d+\.safetensors")


def _progress_at(number: int) -> dict[str, Any]:
    return {"number": number, "open": False, "assignments": []}


class RunWriter(RunReader):
    """Call `recover` before adding rounds."""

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
        create_database(draft / DATABASE)
        with cls(draft, disk) as writer:
            staged = writer.stage(0, blobs)
            with writer._transaction():
                writer._db.put_facts({**facts, "progress": _progress_at(0), "notes": {}})
                writer._add_checkpoint(Checkpoint(0, 0, {}), staged, 0)
        disk.sync(draft)
        folder.parent.mkdir(exist_ok=True)
        disk.rename(draft, folder)
        return cls(folder, disk)

    @contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[None]:
        self._db.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._db.run("BEGIN IMMEDIATE")
        try:
            yield
            self._disk.commit(self._db.connection)
        finally:
            self._db.connection.rollback()

    def set_facts(self, **facts: Any) -> None:
        with self._transaction():
            self._db.put_facts(facts)

    def save_progress(self, progress: Mapping[str, Any]) -> None:
        """Survives a crash without a sync. A power cut may lose it: the round then opens anew."""
        with self._transaction(durable=False):
            self._db.put_facts({"progress": progress})

    def stage(self, number: int, blobs: Mapping[str, Arrays]) -> list[StoredFile]:
        """Puts a round's files on disk. They are no part of the run until `commit`."""
        staged: list[StoredFile] = []
        with ExitStack() as on_error:
            on_error.callback(self._remove, (file.name for file in staged))  # the disk may be full
            for position, (key, arrays) in enumerate(blobs.items()):
                name = f"{number:08d}-{key.partition('/')[0]}-{position}.safetensors"
                staged.append(StoredFile(key, name, checksum(arrays)))
                self._disk.write(
                    self.files / name, arrays, {"fedserve_format": f"{FORMAT_VERSION}"}
                )
            for file in staged:
                self._disk.sync(self.files / file.name)
            self._disk.sync(self.files)
            on_error.pop_all()
        return staged

    def commit(
        self,
        record: RoundRecord,
        progress: Mapping[str, Any],
        checkpoint: Checkpoint,
        staged: list[StoredFile],
        keep: int,
    ) -> None:
        with self._transaction():
            self._add_round(record, progress, checkpoint.notes)
            self._add_checkpoint(checkpoint, staged, self._checkpoint_row(None)[1]["manifest"])
            oldest = self.kept_rounds()[-keep:][0]
            self._db.run("DELETE FROM checkpoints WHERE key < ?", oldest)
            unused = self._take_files("superseded <= ?", oldest)
        self._remove(unused)

    def abandon(self, record: RoundRecord, progress: Mapping[str, Any], notes: Any) -> None:
        with self._transaction():
            self._add_round(record, progress, notes)

    def _add_round(self, record: RoundRecord, progress: Mapping[str, Any], notes: Any) -> None:
        if self._db.run("SELECT 1 FROM rounds WHERE key >= ?", record.number):
            raise StateError(f"round {record.number} of {self.folder} has been closed already")
        self._db.put("rounds", record.number, record.to_json())
        self._db.put_facts({"progress": progress, "notes": notes})

    def _add_checkpoint(
        self, checkpoint: Checkpoint, staged: list[StoredFile], previous_manifest: int
    ) -> None:
        number, replaced = checkpoint.round, []
        current = "WHERE key = ? AND +superseded IS NULL"  # the + keeps SQLite on the key's index
        for file in staged:
            replaced += self._db.run(f"SELECT key, file, checksum FROM blobs {current}", file.key)
            self._db.run(f"UPDATE blobs SET superseded = ? {current}", number, file.key)
            row = (file.key, number, file.name, file.checksum)
            self._db.run("INSERT INTO blobs VALUES (?, ?, NULL, ?, ?)", *row)
        fields = {
            "version": checkpoint.version,
            "notes": checkpoint.notes,
            "manifest": previous_manifest ^ manifest([*replaced, *staged]),
        }
        self._db.put("checkpoints", number, json.dumps(fields))

    def _take_files(self, condition: str, number: int) -> list[str]:
        rows = self._db.run(f"SELECT file FROM blobs WHERE {condition}", number)
        self._db.run(f"DELETE FROM blobs WHERE {condition}", number)
        return [name for (name,) in rows]

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):  # nothing refers to it, and the next start tries again
                self._disk.remove(self.files / name)

    def _verify(self, number: int) -> None:
        for file in self.contents(number).values():
            self._read(file)

    def rollback(self, number: int, reason: str) -> None:
        """Later rounds stay in the history, marked; their files move to `rolled-back`."""
        self._check_database()
        self._verify(number)
        self._return_to(number, reason)

    def _return_to(self, number: int, reason: str) -> None:
        notes = self.checkpoint(number).notes
        with self._transaction():
            for record in self.history(after=number):
                if record.status == "committed":
                    record.status, record.reason = "rolled-back", reason
                    self._db.put("rounds", record.number, record.to_json())
            self._db.run("DELETE FROM checkpoints WHERE key > ?", number)
            self._db.run("UPDATE blobs SET superseded = NULL WHERE superseded > ?", number)
            undone = self._take_files("round > ?", number)
            progress = _progress_at(self.fact("progress")["number"])
            self._db.put_facts({"progress": progress, "notes": notes})
        if undone:
            aside = self.folder / "rolled-back"
            shutil.rmtree(aside, ignore_errors=True)
            for name in undone:
                with suppress(OSError):  # the rollback stands; the next start removes the file
                    aside.mkdir(exist_ok=True)
                    self._disk.rename(self.files / name, aside / name)

    def recover(self) -> str | None:
        """Checks the run and clears a crash's leftovers. Describes any damage that it survived."""
        self._check_database()
        damage = None
        for number in reversed(self.kept_rounds()):
            try:
                self._verify(number)
                break
            except DamagedFile as error:
                damage = damage or str(error)
        else:
            raise StateError(
                f"{damage}, and no kept round is whole; restore the run from a backup, "
                "or try `fedserve export` and start a new run from that model"
            )
        if damage:
            self._return_to(number, damage)
        in_use = {name for (name,) in self._db.run("SELECT file FROM blobs")}
        self._remove(sorted({path.name for path in self.files.iterdir()} - in_use))
        self._sync_location()
        if damage:
            return f"{damage}; the run went back to round {number}"
        if unreadable := self._db.first_mismatch("rounds"):  # the run can go on without it
            return f"the record of round {unreadable} in {self._db.path} is damaged"
        return None

    def _check_database(self) -> None:
        if self._db.run("PRAGMA integrity_check(1)") != [("ok",)]:
            raise self._db.damaged("it fails SQLite's integrity check")
        for number in self.kept_rounds():
            self.contents(number)
        # SQLite silently drops a damaged or missing log. A crash leaves one round's files at most.
        known = self.fact("progress")["number"]
        names = (_FILE_NAME.fullmatch(path.name) for path in self.files.glob("*"))
        if (newest := max((int(name[1]) for name in names if name), default=0)) > known + 1:
            raise self._db.damaged(
                f"it ends at round {known}, but there are files of round {newest}; "
                f"was it copied without {DATABASE}-wal?"
            )

    def _sync_location(self) -> None:
        """At every start, as the one that made these folders may have died before syncing them."""
        folder = self.folder.resolve()
        for parent in folder.parents:
            if parent.stat().st_dev == folder.stat().st_dev and os.access(parent, os.R_OK):
                self._disk.sync(parent)
