"""The SIMD codec for floats of 32 and 16 bits, and for quantised blocks of 8 and 4."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedserve.kernels._native import Codec


@cache
def codec(bits: int) -> "Codec":
    """Every target gives the same bits, so it is always the fastest."""
    from fedserve.kernels import _native  # late, so that the back end can say if it is missing

    return _native.Codec(_native.targets()[0], bits)
