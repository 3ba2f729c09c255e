"""Comparative gradient elimination (Gupta et al., 2021)."""

import numpy as np

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule


class ComparativeElimination(Rule):
    """The plain mean of the n − f shortest updates. Needs n > 2f."""

    name = "cge"
    reads_every_row = True

    def __init__(self, *, f: int, strict: bool = True) -> None:
        self.f = f
        self.strict = strict

    @property
    def min_updates(self) -> int:
        return 2 * self.f + 1 if self.strict else 1

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        norms, count = np.sqrt(updates.squared_norms), max(1, updates.n - self.f)
        weights = np.zeros(updates.n)
        weights[np.argsort(norms, kind="stable")[:count]] = 1 / count
        why = f"it takes only the shortest {count} of {updates.n} updates"
        update = updates.weighted_sum(weights)
        return Outcome(update, self.name, weights=weights, scores=norms, passed_over=why)
