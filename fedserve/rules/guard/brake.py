"""Shortens a step that would undo earlier rounds, as when no honest client took part."""

import math
from dataclasses import dataclass

import numpy as np

from fedserve.kernels.base import Vector
from fedserve.rules.guard.objective import Objective

_LENGTHS = (1.0, 0.5, 0.25, 0.125)
# Honest rounds raise the loss now and then. Together they may give back this share of the
# loss, or of the progress so far if that is less.
_TOLERATED_RISE = 0.1
_FORGIVEN_EACH_ROUND = 0.1


@dataclass
class Brake:
    progress: float = 0.0
    """The loss saved by all rounds so far."""
    setback: float = 0.0
    """The loss given back lately, and not yet regained."""

    def step_length(self, update: Vector, objective: Objective) -> float:
        """The longest part of the update that does no clear harm, or 0."""
        self.setback *= 1 - _FORGIVEN_EACH_ROUND
        before = objective.before
        room = max(0.0, _TOLERATED_RISE * min(abs(before), self.progress) - self.setback)
        for length in _LENGTHS:
            rise = objective.loss(update * np.float32(length)) - before
            if rise <= length * room:
                if math.isfinite(rise):
                    self.progress -= rise
                    self.setback = max(0.0, self.setback + rise)
                return length
        return 0.0
