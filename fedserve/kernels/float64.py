"""The primitives for float64 rows, whose differences float32 alone would round away.

Sums are taken in float64. Order statistics and distances do not depend on where the origin lies,
so they run on the float32 kernels, over the rows minus their median.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import numpy as np

from fedserve.errors import ConfigError, NonFiniteRow
from fedserve.kernels.base import Backend, Floats, Mask, UpdateMatrix, Vector

_FARTHEST_CENTRE = 1e30  # from which no float32 value is more than float32's range away


def guarded(centre: Vector) -> Vector:
    """The centre, with zero wherever a row's difference from it could overflow."""
    if centre.min() > -_FARTHEST_CENTRE and centre.max() < _FARTHEST_CENTRE:
        return centre
    return centre * (abs(centre) < _FARTHEST_CENTRE)


class Float64Matrix(UpdateMatrix):
    def __init__(self, backend: Backend, narrow: Backend, rows: Sequence[Vector]) -> None:
        super().__init__(backend, rows)
        self._narrow = narrow

    @contextmanager
    def _naming_bad_rows(self) -> Iterator[None]:
        """To the float32 kernels, a value beyond their range is just infinite."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                yield
        except NonFiniteRow as error:
            if self.backend.first_non_finite(self.rows[error.row]) is not None:
                raise
            raise ConfigError(
                f"row {error.row} holds a value beyond float32's range of ±3.4e38"
            ) from None

    def _rounded_rows(self) -> Any:
        rounded = self.backend.xp.empty((self.n, self.d), np.float32)
        for target, row in zip(rounded, self.rows, strict=True):
            target[...] = row
        return rounded

    @cached_property
    def _rounded(self) -> UpdateMatrix:
        """For products, which rounding changes by no more than float32's precision."""
        return self._narrow.matrix(self._rounded_rows())

    @cached_property
    def _centred(self) -> tuple[Vector, UpdateMatrix]:
        with self._naming_bad_rows():
            rows = self._rounded_rows()
            centre = self._narrow.matrix(rows).median()
        centre = guarded(centre).astype(np.float64)
        for target, row in zip(rows, self.rows, strict=True):
            np.subtract(row, centre, out=target, casting="same_kind")
        return centre, self._narrow.matrix(rows)

    def matvec(self, vector: Vector) -> Floats:
        with self._naming_bad_rows():
            return self._rounded.matvec(vector.astype(np.float32))

    def squared_distances_to(self, vector: Vector) -> Floats:
        centre, residuals = self._centred
        return residuals.squared_distances_to((vector - centre).astype(np.float32))

    def mean_around_median(self, keep: int) -> Vector:
        centre, residuals = self._centred
        return centre + residuals.mean_around_median(keep)

    def means_of(self, groups: Mask) -> UpdateMatrix:
        if 2 * groups.sum(axis=1).min() <= self.n:  # the median may lie far from such a group
            return super().means_of(groups)
        centre, residuals = self._centred
        return self.backend.matrix([centre + mean for mean in residuals.means_of(groups).rows])

    def _squared_distances(self) -> Floats:
        return self._centred[1].squared_distances

    def _gram(self) -> Floats:
        with self._naming_bad_rows():
            return self._rounded.gram

    def _squared_norms(self) -> Floats:
        with self._naming_bad_rows():
            return self._rounded.squared_norms

    def _weighted_sum(self, weights: Floats) -> Vector:
        total = self.backend.xp.zeros(self.d, np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            for row in np.flatnonzero(weights).tolist():
                total += self.rows[row] * float(weights[row])
        if self.backend.first_non_finite(total) is not None:
            _ = self.squared_norms  # raises for the row at fault
        return total

    def _sorted_means(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        centre, residuals = self._centred
        means = [centre + mean for mean in residuals._sorted_means(ranges, None)[0]]
        return means, None if weights is None else self._weighted_sum(weights)


class Float64Backend:
    """A back end's arithmetic, on float64 vectors. It serves `aggregate`, and stores no rows."""

    matrix_type = Float64Matrix

    def __init__(self, narrow: Backend) -> None:
        self.narrow, self.name, self.xp = narrow, narrow.name, narrow.xp
        self.to_host, self.to_torch = narrow.to_host, narrow.to_torch

    def matrix(self, rows: Sequence[Vector] | Any) -> UpdateMatrix:
        wide = [row.astype(np.float64, copy=False) for row in rows]
        return self.matrix_type(cast(Backend, self), self.narrow, wide)

    def from_host(self, array: Any) -> Vector:
        return self.xp.asarray(array)

    def first_non_finite(self, vector: Vector) -> int | None:
        finite = self.xp.isfinite(vector)
        return None if finite.all() else int(self.to_host(finite).argmin())
