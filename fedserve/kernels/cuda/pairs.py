"""Launches csrc/cuda/pairs.cu: the n×n squared distances or dot products of a matrix's rows."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats
from fedserve.kernels.cuda.card import ceil_div, split_columns
from fedserve.kernels.cuda.catalogue import (
    FEW_PAIRS_SIZES,
    NETWORK_THREADS,
    PAIR_TILE,
    few_pair_sums,
    few_pairs_size,
    pair_panels,
    pair_sums,
)

if TYPE_CHECKING:
    from fedserve.kernels.cuda.matrix import CudaMatrix

_PANEL = 16
_UNDERFLOW = 1e-31
"""Per column: above this, the terms that float32 flushed to zero (each below 1.2e-38) are noise."""


def all_pairs(matrix: CudaMatrix, *, distance: bool) -> Floats:
    """Sums in float32, then again in float64 for the pairs that left float32's range.

    Each result depends on its own two rows alone, so an outlier disturbs no other pair.
    """
    n = matrix.n
    size = few_pairs_size(n)
    sums = _in_registers(matrix, distance, size) if size else _in_tiles(matrix, "float", distance)
    faintest = _UNDERFLOW * matrix.d
    if distance:
        np.fill_diagonal(sums, faintest)  # until the end, as no kernel writes it
    redo = ~np.isfinite(sums)
    if redo.any() or n == 1:
        matrix.require_finite()
    if distance:
        redo |= sums < faintest
    else:
        faint = sums.diagonal() < faintest
        redo |= faint | faint[:, None]
    if redo.any():
        sums[redo] = _in_tiles(matrix, "double", distance, _jobs_holding(redo))[redo]
    if distance:
        np.fill_diagonal(sums, 0)
    return sums


@lru_cache(maxsize=8)
def _jobs(n: int) -> NDArray[np.intp]:
    """Pairs of panels. Job (2k, 2k + 1) also covers the pairs inside each of its two."""
    panels = ceil_div(n, _PANEL)
    jobs = [(a, b) for a in range(panels) for b in range(a + 1, panels)]
    return np.array([*jobs, (panels - 1, panels)] if panels % 2 else jobs)


def _jobs_holding(pairs: NDArray[np.bool_]) -> NDArray[np.intp]:
    starts = np.arange(0, len(pairs), _PANEL)
    by_panel = np.logical_or.reduceat(np.logical_or.reduceat(pairs, starts, 0), starts, 1)
    jobs = np.argwhere(np.triu(by_panel))
    inside = jobs[:, 0] == jobs[:, 1]
    jobs[inside] = jobs[inside] // 2 * 2 + (0, 1)
    return np.unique(jobs, axis=0)


def _in_registers(matrix: CudaMatrix, distance: bool, size: int) -> Floats:
    # Two whole waves: a third that is partly empty costs a tenth of the time.
    span, parts = split_columns(matrix.d, 4 / FEW_PAIRS_SIZES[size], 4 * NETWORK_THREADS)
    with matrix.card.active() as cupy:
        partial = cupy.empty((matrix.n**2, parts * NETWORK_THREADS // 32), dtype=np.float64)
        matrix.card.launch(
            few_pair_sums(distance, size),
            (1, parts),
            *(matrix.row_table, np.int32(matrix.n), matrix.d, span, matrix.aligned, partial),
            threads=NETWORK_THREADS,
        )
        return _symmetric(matrix, partial)


def _in_tiles(
    matrix: CudaMatrix, real: str, distance: bool, jobs: NDArray[np.intp] | None = None
) -> Floats:
    """Pairs outside the given `jobs` come back as rubbish."""
    n, panels = matrix.n, pair_panels(matrix.n)
    span, parts = split_columns(matrix.d, len(_jobs(n)), PAIR_TILE // _PANEL)
    jobs, slices = _jobs(n) if jobs is None else jobs, 4 if panels == 1 else 1
    with matrix.card.active() as cupy:
        partial = cupy.empty((n * n, parts * slices), dtype=np.float64)
        matrix.card.launch(
            pair_sums(real, distance, panels),
            (len(jobs), parts),
            matrix.row_table,
            None if n <= 2 * _PANEL else cupy.asarray(np.ascontiguousarray(jobs, dtype=np.int32)),
            *(np.int32(n), matrix.d, span, partial),
        )
        return _symmetric(matrix, partial)


def _symmetric(matrix: CudaMatrix, partial: Any) -> Floats:
    upper = matrix.sum_parts(partial).reshape(matrix.n, matrix.n)
    return np.where(_lower_triangle(matrix.n), upper.T, upper)


_lower_triangle = lru_cache(maxsize=8)(lambda n: np.tri(n, dtype=bool))
