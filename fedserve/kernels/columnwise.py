"""A matrix that is worked on in ranges of columns: tiles that pass through a card, or shards.

Each primitive is either one value for each column, or a sum over the columns. So it is the same
job on every range, and the results are joined or added.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from fedserve.kernels.base import Backend, Floats, Mask, Row, UpdateMatrix, Vector

NOTHING: Floats = np.empty(0)


class Kind(IntEnum):
    ROW = auto()
    SORTED_MEANS = auto()
    SORTED_MEANS_AND_DISTANCES = auto()
    MEAN_AROUND_MEDIAN = auto()
    WEIGHTED_SUM = auto()
    DISTANCES = auto()
    GRAM = auto()
    NORMS = auto()
    MATVEC = auto()
    DISTANCES_TO = auto()
    # These make rows.
    MEANS_OF = auto()
    SCALED = auto()
    COPY = auto()


class Answer(NamedTuple):
    vectors: Sequence[Vector] = ()
    sums: Floats = NOTHING
    """Flat."""


class Job(NamedTuple):
    """All numbers, so that it can travel as tensors."""

    kind: Kind
    ranks: Sequence[int] = ()
    weights: Floats = NOTHING
    """Flat."""
    vector: Vector | None = None

    def for_columns(self, start: int, stop: int) -> Job:
        return self if self.vector is None else self._replace(vector=self.vector[start:stop])

    def rows_made(self, n: int) -> int:
        """By a job that makes rows, from n."""
        return {Kind.MEANS_OF: len(self.weights) // n, Kind.SCALED: n, Kind.COPY: 1}[self.kind]

    def on(self, matrix: UpdateMatrix) -> Answer:
        match self.kind:
            case Kind.ROW:
                return Answer(list(matrix.rows))
            case Kind.SORTED_MEANS | Kind.SORTED_MEANS_AND_DISTANCES:
                return self._sorted_means(matrix)
            case Kind.MEAN_AROUND_MEDIAN:
                return Answer([matrix.mean_around_median(self.ranks[0])])
            case Kind.WEIGHTED_SUM:
                return Answer([matrix.weighted_sum(self.weights)])
            case Kind.DISTANCES:
                return Answer(sums=matrix.squared_distances.ravel())
            case Kind.GRAM:
                return Answer(sums=matrix.gram.ravel())
            case Kind.NORMS:
                return Answer(sums=matrix.squared_norms)
            case Kind.MATVEC:
                return Answer(sums=matrix.matvec(self.vector))
            case Kind.DISTANCES_TO:
                return Answer(sums=matrix.squared_distances_to(self.vector))
            case Kind.MEANS_OF:
                return Answer(matrix.means_of(self.weights.reshape(-1, matrix.n) != 0).held)
            case Kind.SCALED:
                return Answer(matrix.scaled(self.weights).held)
            case Kind.COPY:
                return Answer(matrix.take([0]).joined(self.vector).held[1:])

    def _sorted_means(self, matrix: UpdateMatrix) -> Answer:
        ranges = list(zip(self.ranks[::2], self.ranks[1::2], strict=True))
        is_fused = self.kind == Kind.SORTED_MEANS_AND_DISTANCES
        sort = matrix._sorted_means_beside_distances if is_fused else matrix._sorted_means
        means, total = sort(ranges, self.weights if len(self.weights) else None)
        sums = matrix.squared_distances.ravel() if is_fused else NOTHING
        return Answer(means if total is None else [*means, total], sums)


class _FetchedRows(Sequence[Vector]):
    def __init__(self, held: Sequence[Row], fetch: Callable[[Row], Vector]) -> None:
        self._held, self._fetch = held, fetch

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._fetch, self._held[index]))
        return self._fetch(self._held[index])


class ColumnwiseMatrix(UpdateMatrix):
    """`backend.matrix` must give one of these for rows like `held`."""

    def __init__(
        self, backend: Backend, held: Sequence[Row], fetch: Callable[[Row], Vector]
    ) -> None:
        super().__init__(backend, _FetchedRows(held, fetch), len(held[0]))
        self.held = held

    @abstractmethod
    def _answer(self, job: Job) -> Answer:
        """Whole vectors, and sums added in the order of the columns.

        A `NonFiniteRow` names the first bad row of all the ranges.
        """

    @abstractmethod
    def _new_rows(self, job: Job) -> Sequence[Row]:
        """The job's vectors, held like this matrix's rows."""

    def joined(self, vector: Vector) -> UpdateMatrix:
        return self.backend.matrix([*self.held, *self._new_rows(Job(Kind.COPY, vector=vector))])

    def scaled(self, factors: Floats) -> UpdateMatrix:
        rows, changed = list(self.held), np.flatnonzero(factors != 1)
        if len(changed):
            some = self.take(changed)
            assert isinstance(some, ColumnwiseMatrix)
            new = some._new_rows(Job(Kind.SCALED, weights=factors[changed]))
            for index, row in zip(changed, new, strict=True):
                rows[index] = row
        return self.backend.matrix(rows)

    def means_of(self, groups: Mask) -> UpdateMatrix:
        job = Job(Kind.MEANS_OF, weights=groups.ravel().astype(np.float64))
        return self.backend.matrix(self._new_rows(job))

    def matvec(self, vector: Vector) -> Floats:
        return self._answer(Job(Kind.MATVEC, vector=vector)).sums

    def squared_distances_to(self, vector: Vector) -> Floats:
        return self._answer(Job(Kind.DISTANCES_TO, vector=vector)).sums

    def mean_around_median(self, keep: int) -> Vector:
        return self._answer(Job(Kind.MEAN_AROUND_MEDIAN, [keep])).vectors[0]

    def _squared_distances(self) -> Floats:
        return self._answer(Job(Kind.DISTANCES)).sums.reshape(self.n, self.n)

    def _gram(self) -> Floats:
        return self._answer(Job(Kind.GRAM)).sums.reshape(self.n, self.n)

    def _squared_norms(self) -> Floats:
        return self._answer(Job(Kind.NORMS)).sums

    def _weighted_sum(self, weights: Floats) -> Vector:
        return self._answer(Job(Kind.WEIGHTED_SUM, weights=weights)).vectors[0]

    def _sorted_means(
        self,
        ranges: Sequence[tuple[int, int]],
        weights: Floats | None,
        kind: Kind = Kind.SORTED_MEANS,
    ) -> tuple[list[Vector], Vector | None]:
        ranks = [rank for pair in ranges for rank in pair]
        vectors, sums = self._answer(Job(kind, ranks, NOTHING if weights is None else weights))
        if len(sums):
            self.squared_distances = sums.reshape(self.n, self.n)
        return list(vectors[: len(ranges)]), None if weights is None else vectors[-1]

    def _sorted_means_beside_distances(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        return self._sorted_means(ranges, weights, Kind.SORTED_MEANS_AND_DISTANCES)
