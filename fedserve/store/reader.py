"""Reads a stored run. It changes no file, and is safe beside a running server."""

import json
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import xor
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import xxhash

from fedserve.config import RunConfig
from fedserve.errors import StateError
from fedserve.history import RoundRecord
from fedserve.privacy.ledger import Spending
from fedserve.store.best import Best, Scores, best_of
from fedserve.store.blobs import Arrays, DamagedFile, read_checked
from fedserve.store.database import Database, disk_errors
from fedserve.store.directory import DATABASE
from fedserve.store.migrations import ADDED_FACTS, by_current_names, upgraded_fact, whole_settings
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState

_LIVE = "round <= ?1 AND (superseded IS NULL OR superseded > ?1)"
_HISTORY_PAGE = 100
SPENT = "spent/"
"""Before a site's name, the key of the fact that holds its `Spending`."""


@dataclass(frozen=True)
class Checkpoint:
    round: int
    version: int
    """How many rounds have been committed to this model. Round 0 is the initial model."""
    notes: dict[str, Any]


class StoredFile(NamedTuple):
    key: str
    name: str
    checksum: str


def manifest(files: Iterable[Iterable[str]]) -> int:
    """A checksum of a set of files' rows. Being an XOR, it can follow just the rows that change."""
    rows = ("\0".join(map(str, file)).encode() for file in files)
    return reduce(xor, map(xxhash.xxh3_64_intdigest, rows), 0)


class RunReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "checkpoints"
        self._db = Database(folder / DATABASE)

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.close()
        if isinstance(error, sqlite3.DatabaseError):
            with disk_errors(self._db.path):
                raise error

    def fact(self, key: str) -> Any:
        """One of: config, meaning, layout, origin, state, progress, notes, or `ADDED_FACTS`."""
        if rows := self._db.select("facts", "WHERE key = ?", key):
            return upgraded_fact(key, rows[0][1], self._db.version)
        if key in ADDED_FACTS:
            return json.loads(ADDED_FACTS[key])
        raise self._db.damaged(f"the fact {key!r} is missing")

    def settings(self) -> dict[str, Any]:
        """Those in effect, with every default filled in."""
        return whole_settings(self.fact("config"), self.fact("meaning"))

    def scores(self) -> dict[int, Scores]:
        """Of the kept models."""
        with self._db.snapshot():
            stored = self.fact("scores")
            return {
                number: Scores(**stored[str(number)])
                if str(number) in stored
                else self._scores_on_record(number)
                for number in self.kept_rounds()
            }

    def _scores_on_record(self, number: int) -> Scores:
        version = self.checkpoint(number).version
        with suppress(StateError):  # a run goes on without a damaged record
            for record in self.history_before(number + 1, 1):
                return Scores(version, record.validation_score)
        return Scores(version)

    def best(self) -> Best | None:
        settings = {key: self.settings()[key] for key in ("best_by", "lower_is_better")}
        return best_of(self.scores(), RunConfig.parse(settings))

    def spending(self) -> dict[str, Spending]:
        """By site, under privacy."""
        rows = self._db.select("facts", "WHERE key GLOB ?", f"{SPENT}*")
        return {key.removeprefix(SPENT): Spending(*fields) for key, fields in rows}

    def history_before(self, number: int | None, count: int) -> list[RoundRecord]:
        """The latest of the earlier rounds, newest first."""
        query = "WHERE key < ? ORDER BY key DESC LIMIT ?"
        rows = self._db.select("rounds", query, sys.maxsize if number is None else number, count)
        return [RoundRecord.from_dict(fields) for _, fields in rows]

    def receipts(self, last: int) -> dict[str, Any]:
        """What each client was told of its latest upload in a closed round; oldest first."""
        if self._db.version == 1:
            return {}
        return dict(reversed(self._db.select("receipts", "ORDER BY rowid DESC LIMIT ?", last)))

    def history(self, after: int = 0, last: int | None = None) -> Iterator[RoundRecord]:
        """In order, the rounds later than `after`; at most the `last` ones."""
        if last is not None:
            skipped = self._db.run(
                "SELECT key FROM rounds ORDER BY key DESC LIMIT 1 OFFSET ?", last
            )
            after = max(after, skipped[0][0] if skipped else 0)
        [(newest,)] = self._db.run("SELECT max(key) FROM rounds")
        return self._records(after, newest)

    def _records(self, after: int, newest: int | None) -> Iterator[RoundRecord]:
        # In pages: an open query would let a slow reader make the server's log file grow.
        page = f"WHERE key > ? AND key <= ? ORDER BY key LIMIT {_HISTORY_PAGE}"
        while rows := self._db.select("rounds", page, after, newest):
            yield from (RoundRecord.from_dict(fields) for _, fields in rows)
            after = rows[-1][0]

    def kept_rounds(self) -> list[int]:
        if not (rows := self._db.run("SELECT key FROM checkpoints ORDER BY key")):
            raise self._db.damaged("it lists no checkpoint")
        return [number for (number,) in rows]

    def _checkpoint_row(self, number: int | None) -> tuple[int, dict[str, Any]]:
        with self._db.snapshot():
            kept = self.kept_rounds()
            number = kept[-1] if number is None else number
            if number not in kept:
                raise StateError(f"round {number} is not kept; kept: {', '.join(map(str, kept))}")
            if not (rows := self._db.select("checkpoints", "WHERE key = ?", number)):
                raise self._db.damaged("its checkpoints are out of order")
            return rows[0]

    def checkpoint(self, number: int | None = None) -> Checkpoint:
        """The newest, or that of a kept round."""
        number, fields = self._checkpoint_row(number)
        return Checkpoint(number, fields["version"], fields["notes"])

    def contents(self, number: int | None = None) -> dict[str, StoredFile]:
        """By key, the files that make up the newest checkpoint, or that of a kept round."""
        with self._db.snapshot():
            number, fields = self._checkpoint_row(number)
            rows = self._db.run(f"SELECT key, file, checksum FROM blobs WHERE {_LIVE}", number)
        if manifest(rows) != fields["manifest"]:
            raise self._db.damaged(f"its list of round {number}'s files has changed")
        return {row[0]: StoredFile(*row) for row in rows}

    def blob(self, key: str, number: int) -> Arrays | None:
        """What was stored under `key` as of round `number`."""
        query = f"SELECT file, checksum FROM blobs WHERE key = ?2 AND {_LIVE}"
        rows = self._db.run(query, number, key)
        return read_checked(self.files / rows[0][0], rows[0][1]) if rows else None

    def _read(self, file: StoredFile) -> Arrays:
        return read_checked(self.files / file.name, file.checksum)

    def kept_model(self, number: int | None = None) -> tuple[int, ModelState]:
        """The newest model, or that of a kept round, and its round."""
        layout = Layout.from_json(self.fact("layout"))
        while True:
            with self._db.snapshot():
                chosen = self.checkpoint(number).round
                files = self.contents(chosen)
            try:
                arrays = self._read(files["model"])
                frozen = self._read(files["frozen"]) if "frozen" in files else {}
                return chosen, ModelState.from_arrays(
                    layout, *map(by_current_names, (arrays, frozen))
                )
            except DamagedFile:
                if chosen in self.kept_rounds():  # else a running server has just pruned it
                    raise
