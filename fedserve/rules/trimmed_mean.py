"""The coordinate-wise trimmed mean (Yin et al., 2018)."""

import math

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.bounded import BoundedRule
from fedserve.rules.parameters import number


class TrimmedMean(BoundedRule):
    """Drops f values at each end, or a `fraction` of however many updates there are."""

    name = "trimmed-mean"
    reads_every_row = True

    def __init__(self, *, f: int, strict: bool = True, fraction: float | None = None) -> None:
        super().__init__(f=f, strict=strict)
        if fraction is not None and fraction != 0:
            fraction = number("fraction", fraction, below=0.5)
        self.fraction = fraction

    @property
    def min_updates(self) -> int:
        return super().min_updates if self.fraction is None else 1

    @property
    def min_to_resist(self) -> int:
        return math.ceil((1 - 1e-9) / self.fraction) if self.fraction else 1

    def _trim(self, n: int) -> int:
        return min(self.f if self.fraction is None else int(self.fraction * n + 1e-9), n // 2)

    def reads(self, n: int, context: RoundContext) -> tuple[list[int], Floats | None]:
        trim = self._trim(n)
        return [trim] if n > 2 * trim else [], None

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        trim = self._trim(updates.n)
        if updates.n == 2 * trim:  # lenient: nothing is left, so take the upper middle value
            return Outcome(updates.ranked_value(trim), self.name)
        return Outcome(updates.trimmed_mean(trim), self.name)
