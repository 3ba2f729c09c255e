"""What a back end provides. Rules are written against these classes and nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedserve.kernels.codec import codec

Vector: TypeAlias = Any
"""A contiguous float32 vector in the back end's memory: a NumPy or a CuPy array."""

Row: TypeAlias = Any
"""A vector, or what stands for one that lies elsewhere: on the host of a card, or on other ranks.

It can be sliced, scaled with `*=` and put in a matrix, whose `rows` give the vector itself.
"""

Floats: TypeAlias = NDArray[np.float64]
"""A small result (n or n×n values), always on the host."""
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]


def same_values(first: Vector, second: Vector) -> bool:
    """Vectors that differ mostly do so at a glance, which saves reading them."""
    glance = slice(None, None, max(1, len(first) // 256))
    return bool((first[glance] == second[glance]).all() and (first == second).all())


def row_blocks(n: int) -> list[slice]:
    """The rows of an n×n result, in runs whose temporary arrays stay in the cache."""
    step = max(1, 2**15 // n)
    return [slice(start, start + step) for start in range(0, n, step)]


class UpdateMatrix(ABC):
    """n read-only float32 rows of d values. The rows need not be adjacent in memory.

    Every primitive raises `NonFiniteRow` for the first row it reads that holds NaN or infinity,
    so no separate pass is needed. Finite input never overflows on the way to a result that is
    itself representable. Results depend on neither the thread count nor the rows' addresses.
    Results are cached and shared between rules: never write to one.
    """

    def __init__(self, backend: Backend, rows: Sequence[Vector], d: int | None = None) -> None:
        self.backend = backend
        self.rows = rows
        """Asking for one may copy it, if it is `held` elsewhere."""
        self.held: Sequence[Row] = rows
        self.n = len(rows)
        self.d = len(rows[0]) if d is None else d
        self._trimmed_means: dict[int, Vector] = {}
        self._weighted_sums: dict[bytes, Vector] = {}

    def held_alike(self, vector: Vector) -> Row:
        """The vector, put where the rows lie. There may be no room for n of them anywhere else."""
        return vector if self.rows is self.held else self.joined(vector).held[-1]

    def take(self, indices: Sequence[int] | NDArray[np.intp]) -> UpdateMatrix:
        """The given rows, without a copy."""
        return self.backend.matrix([self.held[index] for index in indices])

    def columns(self, start: int, stop: int) -> UpdateMatrix:
        """The given columns, without a copy."""
        return self.backend.matrix([row[start:stop] for row in self.held])

    def joined(self, vector: Vector) -> UpdateMatrix:
        """With one more row."""
        return self.backend.matrix([*self.held, vector])

    def scaled(self, factors: Floats) -> UpdateMatrix:
        """Each row times its factor. One whose factor is 1 is not copied."""
        return self.backend.matrix(
            [
                row if factor == 1 else self.backend.matrix([row]).weighted_sum([factor])
                for row, factor in zip(self.held, factors, strict=True)
            ]
        )

    def means_of(self, groups: Mask) -> UpdateMatrix:
        """For each row of the m×n `groups`, the mean of the rows that it marks."""
        return self.backend.matrix([self._weighted_sum(group / group.sum()) for group in groups])

    @cached_property
    def squared_distances(self) -> Floats:
        """n×n, within 1e-4 (relative) of float64 however close or far the rows are."""
        return self._squared_distances()

    @cached_property
    def gram(self) -> Floats:
        return self._gram()

    @cached_property
    def squared_norms(self) -> Floats:
        return self._squared_norms()

    @property
    def median_trim(self) -> int:
        """The trim that leaves the middle value, or the middle two."""
        return (self.n - 1) // 2

    def median(self) -> Vector:
        return self.trimmed_mean(self.median_trim)

    def trimmed_mean(self, trim: int) -> Vector:
        """Per coordinate, the mean without the `trim` smallest and `trim` largest values."""
        self.prefetch([trim])
        return self._trimmed_means[trim]

    def weighted_sum(self, weights: ArrayLike) -> Vector:
        """Σ weights[i]·row i. Rows of weight zero are not read. Cached only by `prefetch`."""
        weights = np.ascontiguousarray(weights, dtype=np.float64)
        prefetched = self._weighted_sums.get(weights.tobytes())
        return self._weighted_sum(weights) if prefetched is None else prefetched

    def prefetch(
        self, trims: Sequence[int], weights: ArrayLike | None = None, *, distances: bool = False
    ) -> None:
        """Computes several trimmed means, and one weighted sum, in a single read of the matrix.

        `distances` says that `squared_distances` will be wanted, so it may share that read.
        """
        missing = sorted(set(trims) - set(self._trimmed_means))
        if not missing:
            return
        mix = None if weights is None else np.ascontiguousarray(weights, dtype=np.float64)
        sort = self._sorted_means_beside_distances if distances else self._sorted_means
        means, total = sort([(trim, self.n - trim) for trim in missing], mix)
        self._trimmed_means.update(zip(missing, means, strict=True))
        if mix is not None:
            self._weighted_sums[mix.tobytes()] = total

    def ranked_value(self, rank: int) -> Vector:
        """Per coordinate, the value at zero-based `rank` in ascending order."""
        return self._sorted_means([(rank, rank + 1)], None)[0][0]

    @abstractmethod
    def matvec(self, vector: Vector) -> Floats:
        """Each row's dot product with `vector`."""

    @abstractmethod
    def squared_distances_to(self, vector: Vector) -> Floats:
        """Each row's squared distance from `vector`, from direct differences."""

    @abstractmethod
    def mean_around_median(self, keep: int) -> Vector:
        """Per coordinate, the mean of the `keep` values nearest the median; ties to the smaller."""

    @abstractmethod
    def _squared_distances(self) -> Floats: ...

    @abstractmethod
    def _gram(self) -> Floats: ...

    @abstractmethod
    def _squared_norms(self) -> Floats: ...

    @abstractmethod
    def _weighted_sum(self, weights: Floats) -> Vector: ...

    @abstractmethod
    def _sorted_means(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        """For each (start, stop), the mean of those sorted ranks; and the weighted sum if asked."""

    def _sorted_means_beside_distances(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        """A back end that can also sets `squared_distances`."""
        return self._sorted_means(ranges, weights)


class RowStore(ABC):
    """The reused rows that uploads stream into. A row is `columns` float32 values."""

    @abstractmethod
    def write(self, slot: int, byte_offset: int, data: memoryview) -> None:
        """Copies one chunk, of any length and alignment, into a row. May finish asynchronously."""

    def decode(self, slot: int, columns: slice, data: memoryview, bits: int) -> bool:
        """Like `write`, for float32, bfloat16 or blocks. False for NaN, infinity or a bad scale."""
        values = np.empty(columns.stop - columns.start, np.float32)
        is_good = codec(bits).decode(np.frombuffer(data, np.uint8), values)
        self.write(slot, 4 * columns.start, values.data)
        return is_good

    @abstractmethod
    def row(self, slot: int) -> Row:
        """A view of a row, for work that is ordered after every earlier `write`."""

    @abstractmethod
    def close(self) -> None:
        """Gives back the memory."""


class Backend(ABC):
    name: str
    """`cpu` or `cuda:N`, which is also PyTorch's name for the device."""

    xp: ModuleType
    """NumPy or CuPy, for element-wise work on single vectors."""

    @property
    def is_host(self) -> bool:
        """Whether its vectors are NumPy's, so that `from_host` and `to_host` are free."""
        return self.xp is np

    @abstractmethod
    def describe(self) -> str:
        """One line for logs and `fedserve doctor`."""

    @abstractmethod
    def matrix(self, rows: Sequence[Row] | Any) -> UpdateMatrix:
        """A view of equally long rows, or of a 2-D array whose rows are contiguous."""

    def vector_of(self, row: Row) -> Vector:
        return self.matrix([row]).rows[0]

    @abstractmethod
    def row_store(
        self, rows: int, columns: int, *, memory_budget: int | None, spill_dir: Path
    ) -> RowStore:
        """Room for a round. Past the budget (bytes) it spills to disk."""

    def require_room(self, rows: int, columns: int) -> None:  # noqa: B027
        """Raises `DeviceError` if a device has no room to work on this many rows."""

    def has_room(self, rows: int, columns: int) -> bool:
        """Whether a device can keep this many more rows."""
        return True

    @abstractmethod
    def first_non_finite(self, vector: Vector) -> int | None:
        """The index of the first NaN or infinity."""

    @abstractmethod
    def from_host(self, array: NDArray[np.float32]) -> Vector:
        """The array in this back end's memory; the CPU makes no copy."""

    @abstractmethod
    def to_host(self, vector: Vector) -> NDArray[Any]:
        """Also for an array of `xp`'s with another type."""

    @abstractmethod
    def to_torch(self, vector: Vector) -> Any:
        """A tensor that shares the vector's memory and is safe to use on torch's current stream."""

    @abstractmethod
    def from_torch(self, tensor: Any) -> Vector:
        """The reverse of `to_torch`, for a contiguous float32 tensor on this device."""
