"""Learns the mixing weights on validation data, as SmartFL does (Xie et al., 2022)."""

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.guard.objective import Objective
from fedserve.rules.trusted import mix

_BATCH = 128
# The first step's typical change to a weight, in equal shares.
_RATE = 0.5
# A full step may raise the loss by this share, and a shorter one by proportionally less.
_TOLERATED_RISE = 0.1
_LENGTHS = (1.0, 0.5, 0.25, 0.125)


def onto_simplex(point: Floats) -> Floats:
    """The nearest non-negative weights that sum to 1."""
    descending = np.sort(point)[::-1]
    shifts = (descending.cumsum() - 1) / np.arange(1, len(point) + 1)
    return np.maximum(point - shifts[descending > shifts][-1], 0)


def fit_shares(
    parameters: UpdateMatrix,
    shrink: Floats,
    buffers: Vector | None,
    start: Floats,
    objective: Objective,
    steps: int,
) -> Floats:
    """Shares that sum to 1, by projected gradient descent from `start`.

    Left free, the sum would shrink: a short step always looks best for one round, and is
    slow over many. So the fit only divides the step, and `step_length` may then shorten it.
    """
    shares, spread = start, 0.0
    for step in range(steps if parameters.n > 1 else 0):
        gradient = objective.gradient(mix(parameters, shares * shrink, buffers), _BATCH)
        if gradient is None:
            shares = _without_worst(parameters, shrink, shares, objective)
            continue
        slopes = parameters.matvec(gradient[: parameters.d]) * shrink
        slopes -= slopes[shares > 0].mean()
        movable = (shares > 0) | (slopes < 0)
        # One scale for all: Adam's scale for each would make noise move as fast as evidence.
        latest = float(np.sqrt(np.mean(slopes[movable] ** 2)))
        spread = max(latest, (spread + latest) / 2)
        if spread > 0:
            rate = _RATE * (1 - step / steps) / movable.sum()
            shares = onto_simplex(shares - rate * slopes / spread)
    return shares


def _without_worst(
    parameters: UpdateMatrix, shrink: Floats, shares: Floats, objective: Objective
) -> Floats:
    """Where the mixture has no gradient: drops the updates that have no finite loss alone."""
    alone = np.diag(shrink)
    sound = [
        share > 0 and objective.loss(parameters.weighted_sum(alone[row]), _BATCH) < np.inf
        for row, share in enumerate(shares)
    ]
    return shares * sound / shares[sound].sum() if any(sound) else shares


def step_length(update: Vector, objective: Objective) -> float:
    """The longest part of the update that does no clear harm; 0 if even a short one does."""
    for length in _LENGTHS:
        allowed = objective.before + _TOLERATED_RISE * length * abs(objective.before)
        loss = objective.loss(update * np.float32(length))
        if loss <= allowed and loss < np.inf:
            return length
    return 0.0
