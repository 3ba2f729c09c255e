"""The coordinate-wise median (Yin et al., 2018)."""

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule


class Median(Rule):
    name = "median"
    reads_every_row = True

    @property
    def min_to_resist(self) -> int:
        return 3  # the median of two is their mean

    def reads(self, n: int, context: RoundContext) -> tuple[list[int], Floats | None]:
        return [(n - 1) // 2], None

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        return Outcome(updates.median(), self.name)
