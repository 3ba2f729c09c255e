"""The sharded back end. Only a store's rows are spread out; any other vector is rank 0's alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Backend, Row, RowStore, UpdateMatrix, Vector
from fedserve.kernels.columnwise import Answer, ColumnwiseMatrix, Job, Kind
from fedserve.kernels.shards.messages import Aim, Request
from fedserve.kernels.shards.ranks import Block, Ranks

_SERVING_VECTORS = 3  # the model, the rule's result and the next model
_BUFFERED_VALUES = 1 << 20  # of each upload, in the network's buffers


@dataclass(frozen=True, eq=False)
class ShardedRow:
    backend: ShardedBackend
    block: Block
    place: int
    start: int
    stop: int
    own: Row
    """The first of these columns, as far as they are rank 0's."""

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, columns: slice) -> ShardedRow:
        first, last, _ = columns.indices(len(self))
        start, stop = self.start + first, self.start + max(first, last)
        return replace(self, start=start, stop=stop, own=self.own[first:last])

    def __imul__(self, factor: float) -> ShardedRow:
        def scale_own() -> Answer:
            own = self.own
            own *= np.float32(factor)
            return Answer()

        job = Job(Kind.SCALED, weights=np.array([factor], np.float64))
        self.backend.ask(Aim.SCALE, [self], job, scale_own)
        return self


class ShardedMatrix(ColumnwiseMatrix):
    backend: ShardedBackend

    def __init__(self, backend: ShardedBackend, held: Sequence[ShardedRow]) -> None:
        super().__init__(backend, held, self._fetched)

    @staticmethod
    def _fetched(row: ShardedRow) -> Vector:
        return ShardedMatrix(row.backend, [row])._answer(Job(Kind.ROW)).vectors[0]

    def _own_share(self, job: Job) -> Answer:
        own = self.backend.local.matrix([row.own for row in self.held])
        return job.for_columns(0, own.d).on(own)

    def _answer(self, job: Job) -> Answer:
        return self.backend.ask(Aim.ANSWER, self.held, job, lambda: self._own_share(job))

    def _new_rows(self, job: Job) -> Sequence[Row]:
        like = self.held[0]
        block = self.backend.ranks.new_block(like.block.bounds)
        own = [like.own] * job.rows_made(self.n)  # empty, unless the share replaces them

        def keep_own() -> Answer:
            own[:] = self._own_share(job).vectors
            return Answer()

        self.backend.ask(Aim.KEEP, self.held, job, keep_own, block)
        return [replace(like, block=block, place=place, own=row) for place, row in enumerate(own)]


def column_bounds(rows: int, columns: int, ranks: int) -> list[int]:
    """Rank 0 takes fewer, so that with all else that it holds it needs about as much as any."""
    besides = _SERVING_VECTORS + min(_SERVING_VECTORS, rows * _BUFFERED_VALUES / max(columns, 1))
    share = max((rows + besides) / ranks - besides, rows / ranks / 4)
    first = math.ceil(columns * share / max(rows, 1))
    return [0, *(first + (columns - first) * rank // (ranks - 1) for rank in range(ranks))]


class ShardedStore(RowStore):
    def __init__(
        self, backend: ShardedBackend, rows: int, columns: int, budget: int | None, spill_dir: Path
    ) -> None:
        ranks, local = backend.ranks, backend.local
        bounds = column_bounds(rows, columns, ranks.link.size)
        self._backend, self._rows, self._columns = backend, rows, columns
        self._own_columns, self._block = bounds[1], ranks.new_block(bounds)
        self._own = local.row_store(rows, bounds[1], memory_budget=budget, spill_dir=spill_dir)
        if columns:
            job = Job(Kind.ROW, [rows] if budget is None else [rows, budget])
            request = backend.request(Aim.OPEN, self._block.number, 0, columns, job=job)
            ranks.ask(request, self._block, local, Answer)

    def decode(self, slot: int, columns: slice, data: memoryview, bits: int) -> bool:
        """Rank 0 decodes and checks, so that no upload waits for a reply."""
        if columns.stop <= self._own_columns:
            return self._own.decode(slot, columns, data, bits)
        return super().decode(slot, columns, data, bits)

    def write(self, slot: int, byte_offset: int, data: memoryview) -> None:
        chunk, offset = np.frombuffer(data, np.uint8), byte_offset
        if not (0 <= slot < self._rows and 0 <= offset <= 4 * self._columns - len(chunk)):
            raise ValueError(f"{len(chunk)} bytes at {offset} do not fit in row {slot}")
        block, feed = self._block, self._backend.ranks.feed
        for rank, start, stop in block.shares(offset, offset + len(chunk), unit=4):
            piece, within = chunk[start - offset : stop - offset], start - 4 * block.bounds[rank]
            if rank:
                feed.write(rank, block.number, slot, within, piece)
            else:
                self._own.write(slot, within, piece.data)

    def row(self, slot: int) -> ShardedRow:
        return ShardedRow(self._backend, self._block, slot, 0, self._columns, self._own.row(slot))

    def close(self) -> None:
        self._own.close()
        self._rows, self._block = 0, Block(0, [])  # the others' memory goes with the last view


class ShardedBackend(Backend):
    def __init__(self, ranks: Ranks, local: Backend) -> None:
        self.ranks, self.local, self.name = ranks, local, local.name

    @property
    def xp(self) -> ModuleType:  # type: ignore[override]
        return self.local.xp

    def request(self, aim: Aim, *fields: Any, **named: Any) -> Request:
        """A run that is on rank 0's CPU is on every rank's."""
        is_own_card = not self.is_host and self.name == self.ranks.device
        by_card = self.ranks.link.joins_cards and is_own_card
        return Request(aim, self.is_host, by_card, *fields, **named)

    def ask(
        self,
        aim: Aim,
        rows: Sequence[ShardedRow],
        job: Job,
        own_share: Callable[[], Answer],
        new: Block | None = None,
    ) -> Answer:
        first, vector = rows[0], job.vector
        if vector is not None and (vector.shape != (len(first),) or vector.dtype != np.float32):
            raise ValueError(f"expected a vector of {len(first)} float32 values")
        places = [(row.block.number, row.place) for row in rows]
        request = self.request(aim, new.number if new else 0, first.start, first.stop, places, job)
        return self.ranks.ask(request, first.block, self.local, own_share)

    def describe(self) -> str:
        return f"{self.ranks.link.size} ranks; the first on {self.local.describe()}"

    def matrix(self, rows: Sequence[Row] | Any) -> UpdateMatrix:
        if not isinstance(rows[0], ShardedRow):
            return self.local.matrix(rows)
        if not len(rows[0]):
            return self.local.matrix([row.own for row in rows])
        return ShardedMatrix(self, list(rows))

    def row_store(
        self, rows: int, columns: int, *, memory_budget: int | None, spill_dir: Path
    ) -> RowStore:
        return ShardedStore(self, rows, columns, memory_budget, spill_dir)

    def require_room(self, rows: int, columns: int) -> None:
        self.local.require_room(rows, columns)

    def has_room(self, rows: int, columns: int) -> bool:
        return self.local.has_room(rows, columns)

    def first_non_finite(self, vector: Vector) -> int | None:
        return self.local.first_non_finite(vector)

    def from_host(self, array: NDArray[np.float32]) -> Vector:
        return self.local.from_host(array)

    def to_host(self, vector: Vector) -> NDArray[np.float32]:
        return self.local.to_host(vector)

    def to_torch(self, vector: Vector) -> Any:
        return self.local.to_torch(vector)

    def from_torch(self, tensor: Any) -> Vector:
        return self.local.from_torch(tensor)
