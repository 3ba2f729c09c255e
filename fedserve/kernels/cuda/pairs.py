"""Launches csrc/cuda/pairs.cu: the n×n squared distances or dot products of a matrix's rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats
from fedserve.kernels.cuda.card import ceil_div, split_columns
from fedserve.kernels.cuda.catalogue import PAIR_TILE, pair_panels, pair_sums

if TYPE_CHECKING:
    from fedserve.kernels.cuda.matrix import CudaMatrix

_PANEL = 16
_UNDERFLOW = 1e-31
"""Per column: above this, the terms that float32 flushed to zero (each below 1.2e-38) are noise."""


def all_pairs(matrix: CudaMatrix, *, distance: bool) -> Floats:
    """Sums in float32, then again in float64 for the pairs that left float32's range.

    Each result depends on its own two rows alone, so an outlier disturbs no other pair.
    """
    n, jobs = matrix.n, _jobs(matrix.n)
    split = split_columns(matrix.d, len(jobs), PAIR_TILE // _PANEL)
    sums = _launch(matrix, "float", distance, jobs, split)
    redo = ~np.isfinite(sums)
    if redo.any() or n == 1:
        matrix.require_finite()
    if distance:
        redo |= (sums < _UNDERFLOW * matrix.d) & ~np.eye(n, dtype=bool)
    else:
        faint = sums.diagonal() < _UNDERFLOW * matrix.d
        redo |= faint | faint[:, None]
    if redo.any():
        exact = _launch(matrix, "double", distance, _jobs_holding(redo), split)
        sums[redo] = exact[redo]
    return sums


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


def _launch(
    matrix: CudaMatrix, real: str, distance: bool, jobs: NDArray[np.intp], split: tuple[int, int]
) -> Floats:
    n, (span, parts), panels = matrix.n, split, pair_panels(matrix.n)
    slices = 4 if panels == 1 else 1
    with matrix.card.active() as cupy:
        partial = cupy.zeros((n * n, parts * slices), dtype=np.float64)
        matrix.card.launch(
            pair_sums(real, distance, panels),
            (len(jobs), parts),
            matrix.row_table,
            None if n <= 2 * _PANEL else cupy.asarray(np.ascontiguousarray(jobs, dtype=np.int32)),
            np.int32(n),
            matrix.d,
            span,
            partial,
        )
        upper = matrix.sum_parts(partial).reshape(n, n)
    return np.where(np.tri(n, dtype=bool), upper.T, upper)
