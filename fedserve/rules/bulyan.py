"""Bulyan (El Mhamdi et al., 2018): repeated Krum, then a mean around each median."""

import numpy as np

from fedserve.kernels.base import Floats, Indices, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.bounded import BoundedRule
from fedserve.rules.krum import krum_scores, nearest_distances

_ROUNDING = 1e-9  # of a score; more than all the subtractions from it can lose


def repeated_krum(squared_distances: Floats, f: int, count: int) -> list[int]:
    """The winners of `count` rounds of Krum, each among the rows not yet picked.

    A pick lowers a score by its distance, and by no more than the farthest one that was counted.
    That gives each score a floor, and only rows whose floor could win are scored again.
    """
    n = len(squared_distances)
    remaining, floors, farthest = np.ones(n, bool), np.empty(n), np.empty(n)

    def rescore(rows: Indices) -> Floats:
        nearest = nearest_distances(squared_distances[rows].compress(remaining, axis=1), f)
        scores = nearest.sum(axis=1)
        floors[rows], farthest[rows] = scores * (1 - _ROUNDING), nearest.max(axis=1, initial=0)
        return scores

    rescore(np.arange(n))
    picks = []
    for _ in range(count):
        # Of identical rows, only the first can win.
        twins = np.flatnonzero(remaining & (squared_distances[floors.argmin()] == 0))
        could_win = floors <= rescore(twins[:1])[0]
        could_win[twins] = twins == twins[0]
        rivals = np.flatnonzero(could_win)
        picks.append(pick := int(rivals[rescore(rivals).argmin()]))
        floors -= np.minimum(squared_distances[pick], farthest)
        remaining[pick], floors[pick] = False, np.inf
    return picks


class Bulyan(BoundedRule):
    name = "bulyan"
    reads_every_row = True
    uses_distances = True

    @property
    def bound(self) -> int:
        return 4 * self.f + 3

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        n = updates.n
        f = min(self.f, max(0, (n - 3) // 4))  # lenient: the largest f that n allows
        picks = sorted(repeated_krum(updates.squared_distances, f, n - 2 * f))
        weights = np.zeros(n)
        weights[picks] = 1 / len(picks)
        update = updates.take(picks).mean_around_median(n - 4 * f)
        scores = krum_scores(updates.squared_distances, f)
        return Outcome(update, self.name, weights=weights, scores=scores)
