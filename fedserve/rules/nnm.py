"""Nearest-neighbour mixing (Allouah et al., 2023), a step before any other rule."""

from dataclasses import replace

import numpy as np

from fedserve.kernels.base import Floats, Mask, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.pre_step import PreStep


def _nearest(squared_distances: Floats, count: int) -> Mask:
    """For each row, itself and its nearest others, `count` in all. Ties go to the first."""
    distances = squared_distances.copy()
    np.fill_diagonal(distances, -1)
    farthest = np.partition(distances, count - 1)[:, count - 1 : count]
    nearer, tied = distances < farthest, distances == farthest
    return nearer | tied & (tied.cumsum(axis=1) <= count - nearer.sum(axis=1, keepdims=True))


class NearestNeighbourMixing(PreStep):
    """Hands `rule` each update's mean over its n − f nearest, itself included. Needs n > 2f."""

    key = "nnm"

    def apply(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        count = max(1, updates.n - self.f)
        nearest = _nearest(updates.squared_distances, count)
        # Honest rows mostly share their neighbours, and then share one vector.
        distinct = {group.tobytes(): group for group in nearest}
        places = {key: place for place, key in enumerate(distinct)}
        means = updates.means_of(np.array([*distinct.values()]))
        mixed = means.take([places[group.tobytes()] for group in nearest])
        outcome = self.rule.aggregate(mixed, context)
        weights = None if outcome.weights is None else np.asarray(outcome.weights) @ nearest / count
        return replace(outcome, weights=weights)
