"""Catches a backdoor while it is taught, before a search of the model would.

One that few sites teach, or that has a large trigger, stays weak beside its class's own features.
But its teachers' updates raise the pull of that class's trigger as no honest ones do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedserve.kernels.base import Mask, UpdateMatrix
from fedserve.rules.guard.backdoors.finding import Lead, Scene
from fedserve.rules.guard.backdoors.lesson import EXACT, ROUGH, Examination
from fedserve.triggers import Aims, Triggers

_STEPS, _EXAMPLES = 8, 3
# Lessons, in standard deviations of the class's score.
_WORTH_A_LOOK, _LOOKS = 0.35, 2
_LEAST_CHANCE, _CHANCE_BY_PULL = 0.45, 0.2
_LONGEST = 0.5
"""Of the run's progress. While a model is that young, honest updates move every pull."""
_MOST_FROM_ONE, _PROOF = 0.3, 0.5
"""Of the evidence: what lessons have beyond chance. So one update is never proof."""
_MEMORY, _FORGOTTEN = 0.94, 0.05


class Sighting(NamedTuple):
    target: int
    trigger: Triggers
    limits: list[float]
    row: int
    """The update that completed the proof."""


@dataclass
class Lookout:
    """A dense trigger for each class of the last search. Plain JSON values, but for `triggers`."""

    targets: list[int]
    limits: list[list[float]]
    evidence: list[float]
    triggers: Triggers

    @classmethod
    def of(cls, scene: Scene, leads: Sequence[Lead], evidence: dict[int, float]) -> Self:
        targets, limits = [lead.target for lead in leads], [lead.limits for lead in leads]
        sums = np.full(len(leads), scene.inspector.greatest_sum)
        aims = Aims(np.array(targets), sums, np.array(limits)[:, 1])
        start = np.zeros((len(leads), scene.inspector.trigger_size), np.float32)
        triggers = scene.inspector.contrasted(
            scene.against_witness, aims, start, _STEPS, _EXAMPLES, scene.random
        )
        return cls(targets, limits, [evidence.get(target, 0.0) for target in targets], triggers)

    @property
    def sighted(self) -> dict[int, float]:
        return {target: x for target, x in zip(self.targets, self.evidence, strict=True) if x}

    def proofs(
        self, scene: Scene, updates: UpdateMatrix, eligible: Mask, work: float
    ) -> Iterator[Sighting]:
        """Tries as many of the updates as `work` pays for, so the cost does not grow with n."""
        self.evidence = [round(_MEMORY * x, 3) * (x > _FORGOTTEN) for x in self.evidence]
        lengths, inspector, found = np.sqrt(updates.squared_norms), scene.inspector, []
        rough = Examination(scene, np.array(self.targets), self.triggers, ROUGH)
        rows, until = (
            np.flatnonzero(eligible & (lengths < _LONGEST * scene.progress)),
            inspector.work + work,
        )
        for row in scene.random.permutation(rows).tolist():
            rises = rough.lessons(updates, row).rises
            found.append((rises.max(), row, int(rises.argmax())))
            if inspector.work >= until:
                break
        for guess, row, index in sorted(found, reverse=True)[:_LOOKS]:
            if guess > _WORTH_A_LOOK and self._is_proof(scene, index, updates, row):
                self.evidence[index] = 0
                yield Sighting(self.targets[index], self.triggers[index], self.limits[index], row)

    def _is_proof(self, scene: Scene, index: int, updates: UpdateMatrix, row: int) -> bool:
        exact = Examination(scene, np.array([self.targets[index]]), self.triggers[[index]], EXACT)
        (rise,), (pull,), chance = exact.lessons(updates, row)
        chance = max(chance, _LEAST_CHANCE, _CHANCE_BY_PULL * pull)
        self.evidence[index] += float(np.clip(rise - chance, 0, _MOST_FROM_ONE))
        return self.evidence[index] >= _PROOF
