"""Averages buffers, such as BatchNorm statistics, which neither the gate nor the fit can see."""

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.clipping import clip_factors
from fedserve.rules.guard.objective import Objective

_LONGEST = 10.0
_EXAMPLES = 128


class BufferMean:
    """The weighted mean of those clients' buffers that work with the round's parameters."""

    def __init__(
        self,
        buffers: UpdateMatrix,
        parameter_step: Vector,
        trusted_norm: float,
        objective: Objective,
    ) -> None:
        self.buffers = buffers
        norms = np.sqrt(buffers.squared_norms)
        self.factors = clip_factors(norms, _LONGEST * trusted_norm)
        join = buffers.backend.xp.concatenate
        losses = np.array(
            [
                objective.loss(join([parameter_step, buffers.weighted_sum(alone)]), _EXAMPLES)
                for alone in np.diag(self.factors)
            ]
        )
        if (self.factors == 1).any():  # scaling long ones down is a last resort
            losses[self.factors < 1] = np.inf
        best = losses.min()
        self.sound = np.isfinite(losses) & (losses <= best + abs(best))

    def __call__(self, shares: Floats) -> Vector:
        if not self.sound.any():
            return self.buffers.backend.xp.zeros(self.buffers.d, np.float32)
        weights = shares * self.sound if shares[self.sound].any() else self.sound * 1.0
        return self.buffers.weighted_sum(weights / weights.sum() * self.factors)
