"""The update matrix's primitives, as kernel launches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import DeviceError, NonFiniteRow
from fedserve.kernels.base import Backend, Floats, UpdateMatrix, Vector
from fedserve.kernels.cuda import catalogue
from fedserve.kernels.cuda.card import (
    Card,
    alignment_flag,
    ceil_div,
    checked_address,
    split_columns,
)
from fedserve.kernels.cuda.catalogue import (
    MAX_RANGES,
    MAX_WEIGHTED_NETWORK,
    NETWORK_THREADS,
    ROW_BATCH,
    SORT_TILE,
    THREADS,
    Kernel,
)
from fedserve.kernels.cuda.pairs import all_pairs

# These mirror the structs in network_sort.cu and tile_sort.cu.
_RANK_RANGE = np.dtype([("out", "u8"), ("scale", "f8"), ("start", "i4"), ("stop", "i4")])
_TILE_JOB = np.dtype([("ranges", [("out", "u8"), ("start", "i4"), ("stop", "i4")], MAX_RANGES)])
_AROUND_MEDIAN = -1


@cache
def _sort_job(size: int) -> np.dtype[np.void]:
    return np.dtype(
        [("rows", "u8", size), ("weights", "f8", size), ("ranges", _RANK_RANGE, MAX_RANGES)]
    )


def _opaque(struct: NDArray[np.void]) -> NDArray[np.void]:
    """CuPy would have NumPy describe every field, which takes longer than the launch."""
    return np.ndarray(1, (np.void, struct.itemsize), struct)


def require_sortable(n: int) -> None:
    if n > SORT_TILE:
        raise DeviceError(f"a GPU takes at most {SORT_TILE:,} updates, not {n:,}; use the CPU")


class CudaMatrix(UpdateMatrix):
    def __init__(self, backend: Backend, card: Card, rows: Sequence[Vector] | Any) -> None:
        super().__init__(backend, rows)
        self.card = card
        if isinstance(rows, card.cupy.ndarray):  # one check spares making n views
            first, stride = checked_address(rows[0], self.d, card), rows.strides[0]
            self._addresses = [first + row * stride for row in range(self.n)]
        else:
            self._addresses = [checked_address(row, self.d, card) for row in rows]

    @cached_property
    def row_table(self) -> Any:
        """The rows' addresses, on the card."""
        return self.card.cupy.asarray(np.array(self._addresses, dtype=np.uint64))

    @property
    def aligned(self) -> np.int32:
        return alignment_flag(self._addresses)

    def require_finite(self, among: Sequence[int] | None = None) -> None:
        """Names the first bad row, after a kernel has noticed that there is one."""
        finite = np.isfinite(self._row_sums(catalogue.ROW_DISTANCES, None))
        for row in range(self.n) if among is None else among:
            if not finite[row]:
                raise NonFiniteRow(row)

    def sum_parts(self, partial: Any) -> Floats:
        """The sum of each row of a float64 array on the card, brought to the host."""
        count, parts = partial.shape
        if parts == 1:
            return partial.get().reshape(count)
        totals = self.card.cupy.empty(count, dtype=np.float64)
        grid = (ceil_div(count, THREADS // 32),)
        self.card.launch(catalogue.SUM_PARTS, grid, partial, count, np.int32(parts), totals)
        return totals.get()

    def matvec(self, vector: Vector) -> Floats:
        return self._checked(self._row_sums(catalogue.ROW_DOTS, vector))

    def squared_distances_to(self, vector: Vector) -> Floats:
        return self._checked(self._row_sums(catalogue.ROW_DISTANCES, vector))

    def mean_around_median(self, keep: int) -> Vector:
        self._require_ranks(0, keep)
        return self._tile_means([(_AROUND_MEDIAN, keep)])[0]

    def _squared_norms(self) -> Floats:
        return self._checked(self._row_sums(catalogue.ROW_DISTANCES, None))

    def _squared_distances(self) -> Floats:
        return all_pairs(self, distance=True)

    def _gram(self) -> Floats:
        return all_pairs(self, distance=False)

    def _weighted_sum(self, weights: Floats) -> Vector:
        self._require_weights(weights)
        used = np.flatnonzero(weights).tolist()
        addresses = [self._addresses[row] for row in used]
        with self.card.active() as cupy:
            if not used:
                return cupy.zeros(self.d, dtype=np.float32)
            # One upload, as each takes as long as reading 100 MB: addresses, weights, a flag.
            count = len(used)
            table = np.array([*addresses, *weights[used].view(np.uint64), 0], dtype=np.uint64)
            out, on_card = cupy.empty(self.d, dtype=np.float32), cupy.asarray(table)
            start = int(on_card.data.ptr)
            self.card.launch(
                catalogue.WEIGHTED_SUM,
                (ceil_div(self.d, 4 * THREADS),),
                *(on_card, start + 8 * count, np.int32(count), self.d, alignment_flag(addresses)),
                *(out, start + 16 * count),
            )
            if on_card.get()[-1]:
                self.require_finite(used)
        return out

    def _sorted_means(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        for start, stop in ranges:
            self._require_ranks(start, stop)
        size = catalogue.network_size(self.n)
        means: list[Vector] = []
        total = None
        for first in range(0, len(ranges), MAX_RANGES):
            batch = ranges[first : first + MAX_RANGES]
            if size is None:
                means += self._tile_means(batch)
            else:
                fused = weights if size <= MAX_WEIGHTED_NETWORK else None
                found, total = self._network_means(size, batch, fused)
                means += found
        if weights is not None and total is None:
            total = self._weighted_sum(weights)  # beside a long sort, a second read is cheap
        return means, total

    def _network_means(
        self, size: int, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        width = catalogue.network_width(size)
        job = np.zeros(1, dtype=_sort_job(size))
        job["rows"][0, : self.n] = self._addresses
        if weights is not None:
            self._require_weights(weights)
            job["weights"][0, : self.n] = weights
        with self.card.active() as cupy:
            means = [cupy.empty(self.d, dtype=np.float32) for _ in ranges]
            total = None if weights is None else cupy.empty(self.d, dtype=np.float32)
            flag = cupy.zeros(1, dtype=np.int32)
            for index, (start, stop) in enumerate(ranges):
                job["ranges"][0, index] = (means[index].data.ptr, 1 / (stop - start), start, stop)
            self.card.launch(
                catalogue.network_means(size),
                (ceil_div(self.d, width * NETWORK_THREADS),),
                _opaque(job),
                np.int32(self.n),
                self.d,
                alignment_flag(self._addresses, width),
                np.int32(len(ranges)),
                total,
                flag,
                threads=NETWORK_THREADS,
            )
            if flag.get()[0]:
                self.require_finite()
        return means, total

    def _tile_means(self, ranges: Sequence[tuple[int, int]]) -> list[Vector]:
        require_sortable(self.n)
        width = min(THREADS, 1 << ((SORT_TILE // self.n).bit_length() - 1))
        job = np.zeros(1, dtype=_TILE_JOB)
        with self.card.active() as cupy:
            means = [cupy.empty(self.d, dtype=np.float32) for _ in ranges]
            flag = cupy.zeros(1, dtype=np.int32)
            for index, (start, stop) in enumerate(ranges):
                job["ranges"][0, index] = (means[index].data.ptr, start, stop)
            self.card.launch(
                catalogue.TILE_MEANS,
                (ceil_div(self.d, width),),
                _opaque(job),
                self.row_table,
                np.int32(self.n),
                self.d,
                np.int32(width),
                np.int32(len(ranges)),
                flag,
            )
            if flag.get()[0]:
                self.require_finite()
        return means

    def _row_sums(self, kernel: Kernel, vector: Vector | None) -> Floats:
        addresses = self._addresses
        if vector is not None:
            addresses = [*addresses, checked_address(vector, self.d, self.card)]
        batches = ceil_div(self.n, ROW_BATCH)
        span, parts = split_columns(self.d, batches, 4 * THREADS)
        with self.card.active() as cupy:
            partial = cupy.empty((self.n, parts), dtype=np.float64)
            self.card.launch(
                kernel,
                (batches, parts),
                self.row_table,
                vector,
                np.int32(self.n),
                self.d,
                span,
                alignment_flag(addresses),
                partial,
            )
            return self.sum_parts(partial)

    def _checked(self, sums: Floats) -> Floats:
        if not np.isfinite(sums).all():
            self.require_finite()
        return sums

    def _require_ranks(self, start: int, stop: int) -> None:
        if not 0 <= start < stop <= self.n:
            raise ValueError(f"ranks {start} to {stop} do not lie within {self.n} rows")

    def _require_weights(self, weights: Floats) -> None:
        if weights.shape != (self.n,):
            raise ValueError(f"expected {self.n} weights, not an array of shape {weights.shape}")
