"""Changes a stored run. The caller holds the state directory's lock.

A round's files are written under new names and synced; one SQLite transaction then makes them part
of the run. A crash before it leaves files that nothing refers to, which the next start removes.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from fedserve.errors import StateError
from fedserve.history import RoundRecord
from fedserve.store.blobs import Arrays, DamagedFile, checksum
from fedserve.store.database import FORMAT_VERSION, create_database
from fedserve.store.directory import DATABASE
from fedserve.store.disk import Disk
from fedserve.store.held import HeldUpdates
from fedserve.store.migrations import migrate
from fedserve.store.reader import Checkpoint, RunReader, StoredFile, manifest
from fedserve.store.retention import Retention

_FILE_NAME = re.compile(r"(\d{8,})-\w+-\d+\.safetensors")


@dataclass(frozen=True)
class Closing:
    """What is stored of a round, whether or not it commits."""

    record: RoundRecord
    progress: Mapping[str, Any]
    receipts: Mapping[str, Any]
    facts: Mapping[str, Any] = field(default_factory=dict)


def _progress_at(number: int) -> dict[str, Any]:
    return {"number": number, "open": False, "assignments": [], "answers": [], "held": {}}


class RunWriter(RunReader):
    """Call `recover` before adding rounds. No file changes until something is written."""

    def __init__(self, folder: Path, disk: Disk | None = None) -> None:
        super().__init__(folder)
        self._disk = disk or Disk()
        self.held = HeldUpdates(folder, self._disk)
        self._kept: dict[int, dict[str, int]] = {}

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
        self._db.start_writing()
        self._db.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._db.run("BEGIN IMMEDIATE")
        try:
            if self._db.version < FORMAT_VERSION:
                migrate(self._db)
            yield
            self._disk.commit(self._db.connection)
            self._db.version = FORMAT_VERSION
        finally:
            self._db.connection.rollback()

    def set_facts(self, **facts: Any) -> None:
        if any(self.fact(key) != value for key, value in facts.items()):  # the disk may be full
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
        self, closing: Closing, checkpoint: Checkpoint, staged: list[StoredFile], keep: Retention
    ) -> None:
        with self._transaction():
            self._add_round(closing, checkpoint.notes)
            previous = self._summary(self.kept_rounds()[-1])
            self._add_checkpoint(checkpoint, staged, previous["manifest"])
            unused = self._thin_out(keep, checkpoint.version)
        self._remove(unused)

    def abandon(self, closing: Closing, notes: Any) -> None:
        with self._transaction():
            self._add_round(closing, notes)

    def put_evaluation(self, record: RoundRecord, facts: Mapping[str, Any]) -> None:
        """The last record, in place of an earlier form of it. No round stays open."""
        with self._transaction():
            self._db.put("rounds", record.number, record.to_json())
            self._db.put_facts({"progress": _progress_at(record.number), **facts})

    def _add_round(self, closing: Closing, notes: Any) -> None:
        number = closing.record.number
        if self._db.run("SELECT 1 FROM rounds WHERE key >= ?", number):
            raise StateError(f"round {number} of {self.folder} has been closed already")
        self._db.put("rounds", number, closing.record.to_json())
        self._db.put_facts({"progress": closing.progress, "notes": notes, **closing.facts})
        for client, receipt in closing.receipts.items():
            self._db.put("receipts", client, json.dumps(receipt))

    def _summary(self, number: int) -> dict[str, int]:
        """A checkpoint's row, read once: its notes may be long."""
        if number not in self._kept:
            fields = self._checkpoint_row(number)[1]
            self._kept[number] = {key: fields[key] for key in ("version", "manifest")}
        return self._kept[number]

    def _thin_out(self, keep: Retention, newest: int) -> list[str]:
        """Drops the checkpoints that `keep` does not want. Returns the files left unused."""
        unused, older, kept = [], -1, self.kept_rounds()
        for number, newer in pairwise(kept):
            if number == keep.best_round or keep.wants(self._summary(number)["version"], newest):
                older = number
                continue
            self._db.run("DELETE FROM checkpoints WHERE key = ?", number)
            del self._kept[number]
            between = "superseded > ?1 AND superseded <= ?2 AND round > ?1"
            unused += self._take_files(between, older, newer)
        return unused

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

    def _take_files(self, condition: str, *values: int) -> list[str]:
        rows = self._db.run(f"SELECT file FROM blobs WHERE {condition}", *values)
        self._db.run(f"DELETE FROM blobs WHERE {condition}", *values)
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
                    record.rolled_back_at = time.time()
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
                f"is {DATABASE}-wal missing or damaged?"
            )

    def _sync_location(self) -> None:
        """At every start, as the one that made these folders may have died before syncing them."""
        folder = self.folder.resolve()
        for parent in folder.parents:
            if parent.stat().st_dev == folder.stat().st_dev and os.access(parent, os.R_OK):
                self._disk.sync(parent)
