"""A class that stands out too little to act on, until the sites' updates settle it.

A backdoor that few sites teach, or that has a large trigger, stays weak beside the class's own
features. But it is still being learnt, so its teachers' updates raise its pull as no others do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedserve.kernels.base import Mask, UpdateMatrix, Vector
from fedserve.rules.guard.backdoors.case import Case, Examination
from fedserve.rules.guard.backdoors.finding import Scene

_SIGHTING = 0.5
"""A lesson, in standard deviations of the class's score."""
_SIGHTINGS_NEEDED = 2
_SWING = 1.1
_LONGEST = 0.25
"""Of the run's progress. While a model is that young, honest updates change every pull."""


def can_be_settled(scene: Scene, updates: UpdateMatrix) -> bool:
    """With two classes, whatever a site teaches moves the one score that there is."""
    return scene.inspector.classes > 2 and bool(_are_short(scene, updates).mean() >= 0.5)


def _are_short(scene: Scene, updates: UpdateMatrix) -> Mask:
    return updates.squared_norms < (_LONGEST * scene.progress) ** 2


@dataclass
class Hunch:
    case: Case
    """Not yet opened."""
    sightings: int = 0

    def is_confirmed_by(
        self,
        scene: Scene,
        updates: UpdateMatrix,
        eligible: Sequence[int],
        moved: Callable[[Vector], Vector],
    ) -> bool:
        """Only the updates with the steepest slopes are tried, so the cost does not grow with n."""
        eligible = np.compress(_are_short(scene, updates)[eligible], eligible).tolist()
        if not eligible:
            return False
        examination = Examination(scene, self.case, _SWING)
        slopes = examination.slopes(updates)
        for row in sorted(eligible, key=lambda row: -slopes[row])[:_SIGHTINGS_NEEDED]:
            if (
                slopes[row] < _SIGHTING / 4
                or examination.lesson(moved(updates.rows[row])) < _SIGHTING
            ):
                break
            self.sightings += 1
        return self.sightings >= _SIGHTINGS_NEEDED
