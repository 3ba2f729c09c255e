"""Averages buffers, such as BatchNorm's statistics, which have no slope."""

import math
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.guard.ledger import FLAGRANT, Strike
from fedserve.rules.guard.probe import NEGLIGIBLE, NOTABLE, Probe

_OTHER_UNITS = 20.0
"""Sites' statistics differ, but not by this factor."""


def average_buffers(
    buffers: UpdateMatrix, shares: Floats, step: Vector, own_size: float, probe: Probe
) -> tuple[Vector, dict[int, Strike]]:
    """The weighted mean, without those that clearly spoil it after the parameters' `step`.

    `own_size` is the norm of the buffers after the server's own training, or zero.
    """
    xp = buffers.backend.xp

    def loss(change: Vector) -> float:
        """As a share of the probe's scale."""
        moved = probe.moved(xp.concatenate([step, change]))
        return probe.critic.loss(moved, probe.sample) / probe.scale

    def mean_of(rows: NDArray[np.bool_]) -> Vector:
        return buffers.weighted_sum(shares * rows / (shares[rows].sum() or 1))

    mean, strikes = buffers.weighted_sum(shares), dict[int, Strike]()
    if not mean.any():
        return mean, strikes
    together, sizes = loss(mean), np.sqrt(buffers.squared_distances_to(-probe.model[len(step) :]))
    ratios = sizes / min(median_low(sizes) or math.inf, own_size or math.inf)
    kept = ratios <= _OTHER_UNITS
    # Huge statistics make the outputs constant, which the loss of a young model hardly notices.
    if not kept.all() and (without := loss(mean_of(kept))) <= together + 1:
        mean, together = mean_of(kept), without
        for row in np.flatnonzero(~kept).tolist():
            reason = (
                f"its buffers, such as BatchNorm's statistics, are {ratios[row]:.3g} times as "
                "large as they should be; check its inputs' units"
            )
            strikes[row] = Strike(reason, FLAGRANT)
    if together > probe.before / probe.scale + NOTABLE:
        better = mean_of(kept & [loss(row) < together for row in buffers.rows])
        if loss(better) < together - NEGLIGIBLE:
            return better, strikes
    return mean, strikes
