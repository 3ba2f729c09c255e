"""The geometric median by smoothed Weiszfeld steps (RFA; Pillutla et al., 2022)."""

import numpy as np

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.parameters import number, whole

_TOLERANCE = 1e-6
_FAR = 100.0


class GeometricMedian(Rule):
    name = "geometric-median"
    reads_every_row = True

    def __init__(self, *, iterations: int = 100, smoothing: float = 1e-6) -> None:
        self.iterations = whole("iterations", iterations, least=1)
        self.smoothing = number("smoothing", smoothing)

    @property
    def min_to_resist(self) -> int:
        return 3

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        # A step shrinks the outliers' pull only by a constant factor, so a start at the plain
        # mean would never get back from 1e30: far rows are left out of the starting point.
        norms = np.sqrt(updates.squared_norms)
        near = norms <= _FAR * np.sort(norms)[updates.n // 2]
        point = updates.weighted_sum(near / near.sum())
        for _ in range(self.iterations):
            distances = np.sqrt(updates.squared_distances_to(point))
            weights = 1 / np.maximum(distances, self.smoothing)
            weights /= weights.sum()
            previous, point = point, updates.weighted_sum(weights)
            latest = updates.backend.matrix([point])
            if latest.squared_distances_to(previous)[0] <= _TOLERANCE**2 * latest.squared_norms[0]:
                break
        return Outcome(point, self.name, weights=weights, scores=distances)
