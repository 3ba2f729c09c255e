"""A matrix that the card works on a tile of columns at a time.

Rows on the host cross to the card tile by tile. Rows on the card are summed over the same tiles,
so that no result depends on where there happened to be room.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fedserve.errors import NonFiniteRow
from fedserve.kernels.base import Backend, Indices, Row, UpdateMatrix, Vector
from fedserve.kernels.columnwise import Answer, ColumnwiseMatrix, Job, Kind
from fedserve.kernels.cuda.card import Card, checked_address
from fedserve.kernels.cuda.host_store import HostRow, HostRowStore
from fedserve.kernels.cuda.matrix import CudaMatrix
from fedserve.kernels.cuda.room import has_room, tile_width

_WITHOUT_SUMS = (Kind.SORTED_MEANS, Kind.MEAN_AROUND_MEDIAN, Kind.WEIGHTED_SUM)


def needs_tiles(rows: Sequence[Row]) -> bool:
    return len(rows[0]) > tile_width(len(rows)) or any(isinstance(row, HostRow) for row in rows)


def _on_card(backend: Backend, row: Row) -> Vector:
    return backend.from_host(row.values) if isinstance(row, HostRow) else row


class TiledMatrix(ColumnwiseMatrix):
    def __init__(self, backend: Backend, card: Card, held: Sequence[Row]) -> None:
        super().__init__(backend, held, partial(_on_card, backend))
        self._card = card
        for row in held:
            if not (isinstance(row, HostRow) and len(row) == self.d):
                checked_address(row, self.d, card)
        self._stores = [*dict.fromkeys(row.store for row in held if isinstance(row, HostRow))]

    def take(self, indices: Sequence[int] | Indices) -> UpdateMatrix:
        """Even if they fit in one tile, since `scaled` relies on it."""
        return TiledMatrix(self.backend, self._card, [self.held[index] for index in indices])

    def joined(self, vector: Vector) -> UpdateMatrix:
        """It reads none of the rows, so it needs no pass over the tiles."""
        checked_address(vector, self.d, self._card)
        if self._keeps_on_card(1):
            return self.backend.matrix([*self.held, vector])
        store = _in_host_memory(1, self.d)
        store.write(0, 0, self.backend.to_host(vector).data)
        return self.backend.matrix([*self.held, store.row(0)])

    def _answer(self, job: Job) -> Answer:
        if job.kind in _WITHOUT_SUMS and not self._stores:
            return job.on(self._whole())
        vectors: list[Vector] = []
        sums = None
        with self._card.active() as cupy, np.errstate(invalid="ignore"):
            for start, part in self._parts(job):
                vectors = vectors or [cupy.empty(self.d, dtype=np.float32) for _ in part.vectors]
                for vector, piece in zip(vectors, part.vectors, strict=True):
                    vector[start : start + len(piece)] = piece
                sums = part.sums if sums is None else sums + part.sums
        assert sums is not None
        return Answer(vectors, sums)

    def _new_rows(self, job: Job) -> Sequence[Row]:
        count = job.rows_made(self.n)
        if self._keeps_on_card(count):
            return job.on(self._whole()).vectors
        new = self._stores[0].another if self._stores else _in_host_memory
        store = new(count, self.d)
        for start, part in self._parts(job):
            for slot, piece in enumerate(part.vectors):
                store.write(slot, 4 * start, self.backend.to_host(piece).data)
        return [store.row(slot) for slot in range(count)]

    def _keeps_on_card(self, new_rows: int) -> bool:
        return not self._stores and has_room(self._card, new_rows, self.d)

    def _whole(self) -> CudaMatrix:
        with self._card.active():
            return CudaMatrix(self.backend, self._card, self.held)

    def _parts(self, job: Job) -> Iterator[tuple[int, Answer]]:
        """Each tile's first column, and its answer."""
        if job.vector is not None:
            checked_address(job.vector, self.d, self._card)
        width, bad_rows = tile_width(self.n), []
        for start in range(0, self.d, width):
            stop = min(start + width, self.d)
            try:
                yield start, job.for_columns(start, stop).on(self._tile(job, start, stop))
            except NonFiniteRow as error:  # a later tile may show an earlier row
                bad_rows.append(error.row)
        if bad_rows:
            raise NonFiniteRow(min(bad_rows))

    def _tile(self, job: Job, start: int, stop: int) -> CudaMatrix:
        """Only the rows that the job reads cross the bus."""
        is_read = job.weights != 0 if job.kind == Kind.WEIGHTED_SUM else np.full(self.n, True)
        with self._card.active() as cupy:
            unread = None if is_read.all() else cupy.zeros(stop - start, dtype=np.float32)
            rows = [
                _on_card(self.backend, row[start:stop]) if wanted else unread
                for row, wanted in zip(self.held, is_read, strict=True)
            ]
            for store in self._stores:
                store.unmap_spilled_pages()
            return CudaMatrix(self.backend, self._card, rows)


def _in_host_memory(rows: int, columns: int) -> HostRowStore:
    return HostRowStore(rows, columns, None, Path())
