"""Krum and Multi-Krum (Blanchard et al., 2017)."""

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, row_blocks
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.bounded import BoundedRule
from fedserve.rules.parameters import whole


def nearest_distances(squared_distances: Floats, f: int) -> Floats:
    """Of rows of distances to all n updates, those to the n − f − 2 nearest others (at least 1)."""
    neighbours = max(1, squared_distances.shape[1] - f - 2)
    # The first sorted column is a row's distance to itself.
    return np.sort(squared_distances)[:, 1 : neighbours + 1]


def krum_scores(squared_distances: Floats, f: int) -> Floats:
    """The sum of each row's `nearest_distances`."""
    blocks = (squared_distances[rows] for rows in row_blocks(len(squared_distances)))
    return np.concatenate([nearest_distances(block, f).sum(axis=1) for block in blocks])


class MultiKrum(BoundedRule):
    """The mean of the m updates with the lowest scores; by default m = n − f."""

    name = "multi-krum"
    reads_every_row = True
    uses_distances = True

    def __init__(self, *, f: int, strict: bool = True, m: int | None = None) -> None:
        super().__init__(f=f, strict=strict)
        self.m = None if m is None else whole("m", m, least=1)

    @property
    def bound(self) -> int:
        return max(2 * self.f + 3, (self.m or 0) + self.f)

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        scores = krum_scores(updates.squared_distances, self.f)
        count = max(1, min(self.m or updates.n, updates.n - self.f))
        best = np.argsort(scores, kind="stable")[:count]
        weights = np.zeros(updates.n)
        weights[best] = 1 / count
        update = updates.rows[best[0]].copy() if count == 1 else updates.weighted_sum(weights)
        why = f"it takes only the most central {count} of {updates.n} updates"
        return Outcome(update, self.name, weights=weights, scores=scores, passed_over=why)


class Krum(MultiKrum):
    """The update with the lowest score, unchanged."""

    name = "krum"

    def __init__(self, *, f: int, strict: bool = True) -> None:
        super().__init__(f=f, strict=strict, m=1)
