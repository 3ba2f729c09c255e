"""Reads a stored run. Safe beside a running server, from any thread or process."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fedserve.errors import StateError
from fedserve.history import RoundRecord
from fedserve.store.blobs import Arrays, DamagedFile, read_checked
from fedserve.store.directory import DATABASE
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    round: int
    version: int
    """How many rounds have been committed to this model. Round 0 is the initial model."""
    notes: dict[str, Any]


class RunReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "checkpoints"
        path = (folder / DATABASE).resolve()
        try:
            self._db = sqlite3.connect(
                f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None, check_same_thread=False
            )
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise StateError(f"cannot open {path}: {error}") from error
        if found != FORMAT_VERSION:
            self._db.close()
            fix = "upgrade fedserve" if found > FORMAT_VERSION else "it is damaged"
            raise StateError(f"{path} has format {found}, not {FORMAT_VERSION}: {fix}")

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.close()
        if isinstance(error, sqlite3.DatabaseError):
            raise StateError(f"cannot use {self.folder / DATABASE}: {error}") from error

    def fact(self, key: str) -> Any:
        """One of: config, meaning, layout, origin, state, progress, notes."""
        (value,) = self._db.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone()
        return json.loads(value)

    def history(self, after: int = 0, last: int | None = None) -> Iterator[RoundRecord]:
        """In order, the rounds later than `after`; at most the `last` ones."""
        if last is not None:
            skipped = "SELECT number FROM rounds ORDER BY number DESC LIMIT 1 OFFSET ?"
            after = max(after, (self._db.execute(skipped, (last,)).fetchone() or [0])[0])
        rows = self._db.execute(
            "SELECT record FROM rounds WHERE number > ? ORDER BY number", (after,)
        )
        return (RoundRecord.from_dict(json.loads(record)) for (record,) in rows)

    def kept_rounds(self) -> list[int]:
        return [row[0] for row in self._db.execute("SELECT round FROM checkpoints ORDER BY round")]

    def checkpoint(self, number: int | None = None) -> Checkpoint:
        """The newest, or that of a kept round."""
        kept = self.kept_rounds()
        number = kept[-1] if number is None else number
        query = "SELECT version, notes FROM checkpoints WHERE round = ?"
        if (row := self._db.execute(query, (number,)).fetchone()) is None:
            raise StateError(f"round {number} is not kept; kept: {', '.join(map(str, kept))}")
        return Checkpoint(number, row[0], json.loads(row[1]))

    def blob(self, key: str, number: int) -> Arrays | None:
        """What was stored under `key` as of round `number`."""
        row = self._db.execute(
            "SELECT file, checksum FROM blobs WHERE key = ? AND round <= ? ORDER BY round DESC",
            (key, number),
        ).fetchone()
        return read_checked(self.files / row[0], row[1]) if row else None

    def kept_model(self, number: int | None = None) -> tuple[int, ModelState]:
        """The newest model, or that of a kept round, and its round."""
        layout = Layout.from_json(self.fact("layout"))
        while True:
            chosen = self.checkpoint(number).round
            try:
                if arrays := self.blob("model", chosen):
                    frozen = self.blob("frozen", chosen) or {}
                    return chosen, ModelState.from_arrays(layout, arrays, frozen)
                raise DamagedFile(f"the model of round {chosen} is missing from {self.folder}")
            except DamagedFile:
                if chosen in self.kept_rounds():  # else a running server has just pruned it
                    raise
