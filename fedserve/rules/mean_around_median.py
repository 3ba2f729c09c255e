"""The mean around the median (Xie et al., 2018)."""

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.bounded import BoundedRule


class MeanAroundMedian(BoundedRule):
    """Each coordinate's mean of the n − f values nearest its median. Needs n > 2f."""

    name = "mean-around-median"
    reads_every_row = True

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        return Outcome(updates.mean_around_median(max(1, updates.n - self.f)), self.name)
