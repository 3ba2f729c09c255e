"""Comparative gradient elimination (Gupta et al., 2021)."""

import numpy as np

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.bounded import BoundedRule


class ComparativeElimination(BoundedRule):
    """The plain mean of the n − f shortest updates. Needs n > 2f."""

    name = "cge"
    reads_every_row = True

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        norms, count = np.sqrt(updates.squared_norms), max(1, updates.n - self.f)
        weights = np.zeros(updates.n)
        weights[np.argsort(norms, kind="stable")[:count]] = 1 / count
        why = f"it takes only the shortest {count} of {updates.n} updates"
        update = updates.weighted_sum(weights)
        return Outcome(update, self.name, weights=weights, scores=norms, passed_over=why)
