"""The geometric median by smoothed Weiszfeld steps (RFA; Pillutla et al., 2022)."""

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.parameters import number, whole

_TOLERANCE = 1e-6
_FAR = 100.0
_MOST_ROWS_FOR_PAIRS = 128  # with more, their distances cost more than the steps that they save
_MOST_CANCELLATION = 1000.0


def _start(squared_lengths: Floats) -> Floats:
    """The mean's weights, without the rows that lie far out.

    A step shrinks the outliers' pull only by a constant factor, so a start at the plain mean would
    never get back from 1e30.
    """
    near = squared_lengths <= _FAR**2 * np.sort(squared_lengths)[len(squared_lengths) // 2]
    return near / near.sum()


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
        if updates.n <= _MOST_ROWS_FOR_PAIRS:
            weights, distances, steps_left = self._steps_from_pairs(updates.squared_distances)
        else:
            weights, steps_left = _start(updates.squared_norms), self.iterations
        point = updates.weighted_sum(weights)
        for _ in range(steps_left):
            weights, distances = self._step(updates.squared_distances_to(point))
            previous, point = point, updates.weighted_sum(weights)
            latest = updates.backend.matrix([point])
            if latest.squared_distances_to(previous)[0] <= _TOLERANCE**2 * latest.squared_norms[0]:
                break
        return Outcome(point, self.name, weights=weights, scores=distances)

    def _step(self, squared_distances: Floats) -> tuple[Floats, Floats]:
        distances = np.sqrt(squared_distances)
        pulls = 1 / np.maximum(distances, self.smoothing)
        return pulls / pulls.sum(), distances

    def _steps_from_pairs(self, pairs: Floats) -> tuple[Floats, Floats, int]:
        """Steps that read no row: with D the pairs, ‖Σwu − uᵢ‖² = (Dw)ᵢ − w·Dw/2.

        Returns the weights, the distances, and the steps that remain if that difference cancels.
        """
        n, differ = len(pairs), (pairs > 0).astype(float)
        weights = _start(pairs[np.sort(pairs)[:, n // 2].argmin()])  # from the most central row
        previous, distances = weights, np.zeros(n)
        for done in range(self.iterations):
            to_rows = pairs @ weights
            squared = np.maximum(to_rows - weights @ to_rows / 2, 0)
            # Errors in D cancel too, as far as the weight lies on the row itself or its copies.
            at_stake = to_rows * (differ @ weights)
            if (at_stake > _MOST_CANCELLATION * np.maximum(squared, self.smoothing**2)).any():
                return weights, distances, self.iterations - done
            step = weights - previous
            if done and abs(step @ pairs @ step) / 2 <= _TOLERANCE**2 * squared.min() / n:
                break
            previous, (weights, distances) = weights, self._step(squared)
        return weights, distances, 0
