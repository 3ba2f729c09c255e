from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Vector: TypeAlias = NDArray[np.float32]
_Floats: TypeAlias = NDArray[np.float64]

def targets() -> list[str]:
    """The SIMD targets that this CPU can run, fastest first."""

def to_halves(vector: _Vector, target: str, bfloat16: bool) -> NDArray[np.uint16]:
    """The bits of the nearest float16 or bfloat16 values."""

class Codec:
    def __init__(self, target: str, bits: int, /) -> None: ...
    def quantise(
        self, step: NDArray[np.float32], count: int, remainder: NDArray[np.uint8]
    ) -> tuple[NDArray[np.float32], NDArray[np.uint8], NDArray[np.uint8]]: ...
    def decode(self, data: NDArray[np.uint8], out: NDArray[np.float32]) -> bool: ...

class Matrix:
    def __init__(
        self,
        rows: Iterable[NDArray[Any]],
        target: str,
        threads: int,
        files: Sequence[tuple[int, int, int]],
        convert: bool = False,
        centre: _Floats | None = None,
        wide: bool = False,
    ) -> None:
        """Rows inside one of the mapped `files` (address, bytes, descriptor) are read from it.

        `convert` allows rows of float16, bfloat16 (as uint16), float64 (less `centre`), and float32
        with a stride. `wide` rows are float32 views of float64, and so are their results; they
        serve only `weighted_sum` and the ranges of `order_statistics`.
        """

    def copy_rows(self) -> list[_Vector]:
        """As contiguous float32."""

    def read(self) -> int:
        """The bitwise OR of every value."""

    def first_non_finite(self) -> int | None:
        """The first such column of the first row."""

    def weighted_sum(self, weights: _Floats) -> _Vector: ...
    def means(self, weights: _Floats, centre: _Vector) -> list[_Vector] | None:
        """A weighted mean for each row of `weights`, summed from `centre`; None on overflow."""

    def row_products(self, other: _Vector | None, difference: bool) -> _Floats:
        """Each row's Σ a·b or Σ (a − b)² with `other`; without one, its squared norm."""

    def pair_products(self, difference: bool) -> _Floats: ...
    def order_statistics(
        self,
        ranges: Sequence[tuple[int, int]],
        keep: int,
        weights: _Floats | None,
        distances: _Floats | None = None,
    ) -> list[_Vector]:
        """Each range's mean; the mean around the median, if `keep`; the weighted sum, if asked.

        The same read fills `distances`, if given, with the pairwise squared distances.
        """
