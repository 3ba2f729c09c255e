"""Rules that bound each update's pull: the clipped mean and centered clipping."""

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.fedavg import NO_EXAMPLES, example_shares
from fedserve.rules.memory import keep, recall
from fedserve.rules.parameters import number, whole


def clip_factors(lengths: Floats, radius: float | Floats) -> Floats:
    return np.divide(radius, lengths, out=np.ones_like(lengths), where=lengths > radius)


class ClippedMean(Rule):
    """FedAvg over updates scaled down to the median norm."""

    name = "clipped-mean"
    reads_every_row = True

    @property
    def min_to_resist(self) -> int:
        return 3  # for a median norm that is an honest one

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        norms = np.sqrt(updates.squared_norms)
        shares = example_shares(context)
        if shares is None:
            return Outcome(None, self.name, alert=NO_EXAMPLES)
        weights = shares * clip_factors(norms, float(np.median(norms)))
        return Outcome(updates.weighted_sum(weights), self.name, weights=weights, scores=norms)


class CenteredClipping(Rule):
    """Karimireddy et al., 2021. Without `tau`, the radius is the median distance to the centre."""

    name = "centered-clipping"
    reads_every_row = True

    def __init__(self, *, tau: float | None = None, iterations: int = 1) -> None:
        self.tau = None if tau is None else number("tau", tau)
        self.iterations = whole("iterations", iterations, least=1)

    @property
    def min_to_resist(self) -> int:
        return 3 if self.tau is None else 1

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        backend = updates.backend
        previous = recall(context.vectors, self.name, backend)
        centre = backend.xp.zeros(updates.d, np.float32) if previous is None else previous
        for _ in range(self.iterations):
            distances = np.sqrt(updates.squared_distances_to(centre))
            radius = float(np.median(distances)) if self.tau is None else self.tau
            weights = clip_factors(distances, radius) / updates.n
            with_centre = updates.joined(centre)
            centre = with_centre.weighted_sum([*weights, max(0.0, 1 - weights.sum())])
        keep(context.vectors, self.name, centre.copy(), backend)
        return Outcome(centre, self.name, weights=weights, scores=distances)
