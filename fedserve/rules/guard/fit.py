"""Learns the mixing weights on validation data, as SmartFL does (Xie et al., 2022)."""

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.guard.objective import Objective
from fedserve.rules.trusted import mix

_BATCH = 128
# The first step's typical change to a weight, in equal shares.
_RATE = 0.5
# Harm is an upward slope this many standard errors above the others'.
_SIGNIFICANT = 3.0
# A client not shown to be harmful keeps this much of its share, so that a small validation set
# cannot decide whose data the model learns from.
_KEPT = 0.25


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
) -> tuple[Floats, NDArray[np.bool_]]:
    """Shares that sum to 1, by projected gradient descent from `start`; and who is harmful.

    Left free, the sum would shrink: a short step always looks best for one round, and is
    slow over many. So the fit only divides the step, and the brake may then shorten it.
    """
    shares, spread = start, 0.0
    batch = min(_BATCH, objective.examples)
    halves, uphill = [], np.zeros(parameters.n)
    for step in range(steps if parameters.n > 1 else 0):
        update = mix(parameters, shares * shrink, buffers)
        gradients = [objective.gradient(update, (batch + 1) // 2) for _ in range(2)]
        if any(gradient is None for gradient in gradients):
            return _only_finite(parameters, shrink, start, objective)
        pair = np.array([parameters.matvec(g[: parameters.d]) for g in gradients if g is not None])
        pair *= shrink
        halves.append(pair - (pair @ shares)[:, None])
        uphill += pair.sum(axis=0)
        slopes = pair.mean(axis=0)
        slopes -= slopes[shares > 0].mean()
        movable = (shares > 0) | (slopes < 0)
        # One scale for all: Adam's scale for each would make noise move as fast as evidence.
        latest = float(np.sqrt(np.mean(slopes[movable] ** 2)))
        spread = max(latest, (spread + latest) / 2)
        if spread > 0:
            rate = _RATE * (1 - step / steps) / movable.sum()
            shares = onto_simplex(shares - rate * slopes / spread)
    if not halves:
        return start, np.zeros(parameters.n, bool)

    seen = np.array(halves)
    independent_batches = min(len(seen), objective.examples / batch)
    error = np.sqrt(np.mean((seen[:, 0] - seen[:, 1]) ** 2, axis=0) / 4 / independent_batches)
    worse = seen.mean(axis=(0, 1)) > _SIGNIFICANT * error
    harmful = worse & (uphill > 0) & (shares < _KEPT * start)
    shares = np.where(harmful, 0, np.maximum(shares, _KEPT * start))
    return shares / shares.sum(), harmful


def _only_finite(
    parameters: UpdateMatrix, shrink: Floats, start: Floats, objective: Objective
) -> tuple[Floats, NDArray[np.bool_]]:
    """Where the mixture has no gradient: drops the updates that have no finite loss alone."""
    losses = [objective.loss(parameters.weighted_sum(alone), _BATCH) for alone in np.diag(shrink)]
    sound = np.isfinite(losses)
    return (start * sound / start[sound].sum() if sound.any() else start), ~sound
