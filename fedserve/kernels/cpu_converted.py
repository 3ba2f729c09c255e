"""A caller's rows of another type or layout, which the CPU kernels convert as they read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedserve.kernels.base import Floats, Indices, UpdateMatrix, Vector
from fedserve.kernels.cpu import CpuBackend, CpuMatrix
from fedserve.kernels.float64 import Float64Backend, Float64Matrix, guarded

# Of two rows' lengths. Rounding them changes a distance above this share by under 1e-5 of itself.
_LEAST_SHARE = 2**-7
_CANDIDATES = 9  # rows, for a central one whose length bounds the others


class ConvertedMatrix(CpuMatrix):
    """Rows of float16, bfloat16 (as uint16), float64 less `centre`, or float32 with a stride."""

    def __init__(
        self, backend: CpuBackend, stored: Sequence[Any], centre: Floats | None = None
    ) -> None:
        self._stored, self._centre = list(stored), centre
        self._kernels = backend.bind(self._stored, convert=True, centre=centre)
        rows = _Float32Rows(backend, self._stored, centre)
        UpdateMatrix.__init__(self, backend, rows, len(self._stored[0]))

    def take(self, indices: Sequence[int] | Indices) -> ConvertedMatrix:
        return ConvertedMatrix(self.backend, [self._stored[i] for i in indices], self._centre)

    def _some_and(self, indices: Indices, vector: Vector) -> ConvertedMatrix:
        stored = [*(self._stored[index] for index in indices), vector]
        return ConvertedMatrix(self.backend, stored, self._centre)


class _Float32Rows(Sequence[Vector]):
    """Copies, made only for a rule that asks for the rows themselves."""

    def __init__(self, backend: CpuBackend, stored: list[Any], centre: Floats | None) -> None:
        self._backend, self._stored, self._centre = backend, stored, centre

    def _copies(self, stored: list[Any]) -> list[Vector]:
        return self._backend.bind(stored, convert=True, centre=self._centre).copy_rows()

    @cached_property
    def _all(self) -> list[Vector]:
        return self._copies(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __iter__(self) -> Iterator[Vector]:
        return iter(self._all)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._all[index]
        return self._copies([self._stored[index]])[0]


class CpuFloat64Matrix(Float64Matrix):
    """Sums and ranks are taken in float64 itself, and nothing is copied."""

    _narrow: CpuBackend

    @cached_property
    def _wide(self) -> Any:
        return self._narrow.bind([row.view(np.float32) for row in self.rows], wide=True)

    @cached_property
    def _rounded(self) -> UpdateMatrix:
        return ConvertedMatrix(self._narrow, self.rows)

    @cached_property
    def _centred(self) -> tuple[Vector, UpdateMatrix]:
        centre = guarded(self.median())
        return centre, ConvertedMatrix(self._narrow, self.rows, centre)

    def _squared_distances(self) -> Floats:
        """From the rounded rows, which spares the median, unless some are too close for that."""
        with self._naming_bad_rows():
            squared = self._rounded.squared_distances
        central = int(np.sort(squared[:_CANDIDATES])[:, self.n // 2].argmin())
        length = np.sqrt(self._rounded.take([central]).squared_norms[0])
        longest = length + np.sqrt(squared[central])  # that each row can be
        too_close = squared < np.square(_LEAST_SHARE * (longest + longest[:, None]))
        np.fill_diagonal(too_close, False)
        return super()._squared_distances() if too_close.any() else squared

    def _weighted_sum(self, weights: Floats) -> Vector:
        with self._naming_bad_rows():
            return self._wide.weighted_sum(weights).view(np.float64)

    def _sorted_means(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        with self._naming_bad_rows():
            means = [mean.view(np.float64) for mean in self._wide.order_statistics(ranges, 0, None)]
        return means, None if weights is None else self._weighted_sum(weights)


class CpuFloat64Backend(Float64Backend):
    matrix_type = CpuFloat64Matrix
