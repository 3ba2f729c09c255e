"""Bulyan (El Mhamdi et al., 2018): repeated Krum, then a mean around each median."""

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.krum import krum_scores


def repeated_krum(squared_distances: Floats, f: int, count: int) -> list[int]:
    """The winners of `count` rounds of Krum, each among the rows not yet picked."""
    remaining = list(range(len(squared_distances)))
    picks = []
    for _ in range(count):
        scores = krum_scores(squared_distances[np.ix_(remaining, remaining)], f)
        picks.append(remaining.pop(int(scores.argmin())))
    return picks


class Bulyan(Rule):
    name = "bulyan"
    reads_every_row = True
    uses_distances = True

    def __init__(self, *, f: int, strict: bool = True) -> None:
        self.f = f
        self.strict = strict

    @property
    def min_updates(self) -> int:
        return 4 * self.f + 3 if self.strict else 1

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        n = updates.n
        f = min(self.f, max(0, (n - 3) // 4))  # lenient: the largest f that n allows
        picks = sorted(repeated_krum(updates.squared_distances, f, n - 2 * f))
        weights = np.zeros(n)
        weights[picks] = 1 / len(picks)
        update = updates.take(picks).mean_around_median(n - 4 * f)
        scores = krum_scores(updates.squared_distances, f)
        return Outcome(update, self.name, weights=weights, scores=scores)
