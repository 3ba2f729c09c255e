"""One backdoor, from the round in which it is found until nobody has taught it for a long time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedserve.kernels.base import Vector
from fedserve.rules.guard.backdoors.finding import Scene
from fedserve.rules.guard.backdoors.lesson import EXACT, Examination, Lessons
from fedserve.rules.guard.backdoors.repair import contrasted, repaired
from fedserve.triggers import Triggers, Weighted

# Pulls are in standard deviations of the class's score.
_STRIKING, _TELLING = 0.3, 0.15
"""Lessons that keep an update out: anyone's; and a named site's, or anyone's while wary."""
_NAMING, _MEMORY = 0.55, 0.6
"""A site is named once its lessons add up to this, earlier ones counting less."""
_USUAL_CHANCE = 0.3
"""Those bounds allow for this much. Any more is taken off a lesson."""
_USUAL_HONEST_LESSON, _EXCUSE_FACTOR, _EXCUSE_MEMORY = 0.1, 1.5, 0.97
_SWING = 0.5
"""Any training may raise a pull that is there already by this share."""
_WARY_ROUNDS = 12
_HAS_RETURNED = 0.4
_EXAMPLES = 24
_MOST_TRIGGERS = 8
_FOLLOW_UPS = 3
"""Repairs after the first: the sites that teach it again show more of the trigger."""


@dataclass
class Case:
    """Plain JSON values, but for `triggers`."""

    target: int
    limits: list[float]
    triggers: Triggers
    """Sparse and dense ones in turn. The first two stay, and later ones make room for newer."""
    active_in: int = 0
    news_in: int = 0
    """The last round that found it, or named a new site."""
    found_in: int = 0
    last_clean_round: int = 0
    repairs_due: int = 1 + _FOLLOW_UPS
    excuse: float = 0.0
    """Taken off every lesson."""
    named: list[str] = field(default_factory=list)
    suspicion: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, scene: Scene, target: int, start: Triggers, limits: list[float]) -> Self:
        return cls(target, limits, contrasted(scene, scene.against_witness, target, start, limits))

    def reopen(self, scene: Scene, start: Triggers) -> None:
        """The search finds it again, or another trigger for the same class."""
        self._add(scene, scene.against_witness, start)
        self.repairs_due = 1 + _FOLLOW_UPS

    def examination(self, scene: Scene) -> Examination:
        return Examination(scene, np.full(len(self.triggers), self.target), self.triggers, EXACT)

    def allow_for(self, honest: Sequence[Lessons]) -> None:
        """One honest update says little, so the highest counts, and fades slowly."""
        beyond = _EXCUSE_FACTOR * (
            max(float(each.rises.max()) for each in honest) - _USUAL_HONEST_LESSON
        )
        self.excuse = max(_EXCUSE_MEMORY * self.excuse, beyond)

    def weigh(self, client: str, lessons: Lessons, number: int) -> bool:
        """Whether to keep the update out. The client may now be among the `named`."""
        is_telling = bool(lessons.rises.max() > _TELLING + self.excuse / 2)
        if client in self.named:
            return is_telling
        excuses = _SWING * lessons.pulls + max(self.excuse, lessons.chance - _USUAL_CHANCE)
        lesson = float((lessons.rises - excuses).max())
        suspicion = _MEMORY * self.suspicion.pop(client, 0.0) + lesson
        if suspicion >= _NAMING:
            self.named.append(client)
            self.news_in = number
            return True
        if suspicion > _TELLING / 2:
            self.suspicion[client] = round(suspicion, 3)
        # Else the teachers of a weak backdoor mend it as fast as it is unlearned.
        return lesson > _STRIKING or (is_telling and number - self.news_in <= _WARY_ROUNDS)

    def learn_from(self, scene: Scene, update: Vector) -> None:
        """A model that has just been taught the backdoor shows its trigger best."""
        weights = 1 / scene.spreads
        models = [(scene.model, -weights), (scene.moved(update), weights)]
        self._add(scene, models, self.triggers[-2:])

    def needs_repair(self, scene: Scene) -> bool:
        if self.repairs_due:
            return True
        rows = scene.inspector.examples(self.target, _EXAMPLES, scene.random)
        return bool(scene.pulls(self.target, self.triggers, rows).max() > _HAS_RETURNED)

    def repair(self, scene: Scene, loss: Callable[[Vector], float]) -> Vector | None:
        self.repairs_due = max(0, self.repairs_due - 1)
        return repaired(scene, self.target, self.triggers, self.limits, loss)

    def _add(self, scene: Scene, models: Sequence[Weighted], start: Triggers) -> None:
        pair = contrasted(scene, models, self.target, start, self.limits)
        later = np.concatenate([self.triggers[2:], pair])
        self.triggers = np.concatenate([self.triggers[:2], later[2 - _MOST_TRIGGERS :]])
