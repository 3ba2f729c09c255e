"""Shortens a step that would do plain harm, as when no honest site took part."""

from dataclasses import dataclass

import numpy as np

from fedserve.kernels.base import Vector
from fedserve.rules.guard.probe import NEGLIGIBLE, NOTABLE, Probe

_LENGTHS = (1.0, 0.5, 0.25, 0.125)


@dataclass
class Brake:
    best_gain: float = 0.0
    """The most that one round has taken off the loss. Overfitting gives it back far more slowly."""
    is_on: bool = False
    """Whether even the shortest step did harm in the last round."""

    def step_length(self, update: Vector, probe: Probe) -> float:
        """The longest part of the update that does not raise the loss both much and surely.

        Failing that it is the shortest, so that validation data that is off cannot stall a run;
        and 0 only if that would be ruinous too.
        """
        tolerated = NOTABLE * float(np.clip(self.best_gain / probe.scale, NEGLIGIBLE, 1))
        for length in _LENGTHS:
            step = update * np.float32(length)
            rise = probe.rise(step)
            needs_proof = not self.is_on and rise <= 1
            if rise <= tolerated * length or (needs_proof and not probe.is_significant_rise(step)):
                self.best_gain, self.is_on = max(self.best_gain, -rise * probe.scale), False
                return length
        self.is_on = True
        return length if rise <= NOTABLE else 0.0
