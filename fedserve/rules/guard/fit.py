"""Moves the mixing weights off FedAvg's, where the validation data shows that it pays.

Learning them there is SmartFL's idea (Xie et al., 2022).
"""

import math
from typing import NamedTuple

import numpy as np

from fedserve.kernels.base import Floats, Mask, UpdateMatrix
from fedserve.rules.guard.ledger import LEAST_WEIGHT
from fedserve.rules.guard.probe import NEGLIGIBLE, SIGNIFICANT, Effects, Probe

_RATE = 0.5
"""The first step's typical change to a weight, in equal shares."""


class Fit(NamedTuple):
    shares: Floats
    """They sum to 1. Left free, the sum would shrink: a short step always looks best for one
    round, and is slow over many."""
    wanted: Mask
    """Rows that the best mixture needs, whatever they do on their own."""


def fit_shares(
    rows: UpdateMatrix,
    shrink: Floats,
    start: Floats,
    surveyed: Floats,
    undoing: Mask,
    probe: Probe,
    steps: int,
) -> Fit:
    """`surveyed` are slopes by fold from a nearby model, for a second opinion on their error."""
    unmoved = Fit(start, np.zeros(rows.n, bool))
    if rows.n < 2 or not steps:
        return unmoved
    by_fold = probe.slopes_by_fold(rows.weighted_sum(start * shrink), rows) * shrink
    slopes = by_fold.mean(axis=0)
    sure = min(_sureness(slopes, each, start, probe) for each in (by_fold, surveyed * shrink))
    if sure <= 1:
        return unmoved
    best = _descend(rows, shrink, start, slopes, probe, steps)
    shares = np.maximum(best + (start - best) / sure, LEAST_WEIGHT * start)
    if start @ slopes > 0:  # it overshoots, so what undoes training would pass for a help
        shares = np.where(undoing, np.minimum(shares, start), shares)
    return Fit(shares / shares.sum(), best > start / 2)


def _sureness(slopes: Floats, by_fold: Floats, shares: Floats, probe: Probe) -> float:
    """Above 1 if the slopes differ both significantly and enough to matter."""
    errors = Effects.of(by_fold - (by_fold @ shares)[:, None], len(probe.sample)).error
    signal, noise = shares @ (slopes - slopes @ shares) ** 2, shares @ errors**2
    # What counts is the error of all the validation data. The sample's own is new each round.
    seen = len(probe.sample) / len(probe.critic.strata)
    signal, noise = signal - (1 - seen) * noise, SIGNIFICANT**2 * seen * noise
    if signal <= (NEGLIGIBLE * probe.scale) ** 2:
        return 0.0
    return float(signal / noise) if noise else math.inf


def _descend(
    rows: UpdateMatrix, shrink: Floats, shares: Floats, slopes: Floats, probe: Probe, steps: int
) -> Floats:
    scale = 0.0
    for step in range(steps):
        if step:
            slopes = probe.next_slopes(rows.weighted_sum(shares * shrink), rows) * shrink
        slopes = slopes - slopes[shares > 0].mean()
        movable = (shares > 0) | (slopes < 0)
        # One scale for all: Adam's scale for each would make noise move as fast as evidence.
        latest = float(np.sqrt(np.mean(slopes[movable] ** 2)))
        scale = max(latest, (scale + latest) / 2)
        if scale > 0:
            rate = _RATE * (1 - step / steps) / movable.sum()
            shares = _onto_simplex(shares - rate * slopes / scale)
    return shares


def _onto_simplex(point: Floats) -> Floats:
    """The nearest non-negative weights that sum to 1."""
    descending = np.sort(point)[::-1]
    shifts = (descending.cumsum() - 1) / np.arange(1, len(point) + 1)
    return np.maximum(point - shifts[descending > shifts][-1], 0)
