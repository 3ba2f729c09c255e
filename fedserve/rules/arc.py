"""Adaptive robust clipping (Allouah et al., 2025), a step before any other rule."""

from dataclasses import replace

import numpy as np

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.clipping import clip_factors
from fedserve.rules.pre_step import PreStep


class AdaptiveClipping(PreStep):
    """Scales the ⌊2f(n − f)/n⌋ longest updates down to the next norm. Needs n > 2f."""

    key = "arc"

    def apply(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        n, f = updates.n, min(self.f, updates.n // 2)  # lenient: a larger f would clip fewer
        norms = np.sqrt(updates.squared_norms)
        factors = clip_factors(norms, np.sort(norms)[n - 1 - 2 * f * (n - f) // n])
        outcome = self.rule.aggregate(updates.scaled(factors), context)
        weights = None if outcome.weights is None else factors * outcome.weights
        return replace(outcome, weights=weights)
