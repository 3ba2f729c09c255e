"""The mean around the median (Xie et al., 2018)."""

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule


class MeanAroundMedian(Rule):
    """Each coordinate's mean of the n − f values nearest its median. Needs n > 2f."""

    name = "mean-around-median"
    reads_every_row = True

    def __init__(self, *, f: int, strict: bool = True) -> None:
        self.f = f
        self.strict = strict

    @property
    def min_updates(self) -> int:
        return 2 * self.f + 1 if self.strict else 1

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        return Outcome(updates.mean_around_median(max(1, updates.n - self.f)), self.name)
