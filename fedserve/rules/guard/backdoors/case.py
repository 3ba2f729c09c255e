"""One backdoor, from the round in which it is found until nobody has taught it for a long time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.base import Triggers
from fedserve.rules.guard.backdoors.finding import Lead, Scene
from fedserve.rules.guard.backdoors.repair import purified, repaired

# Pulls are in standard deviations of the class's score.
_STRIKING, _TELLING = 0.3, 0.15
"""Lessons that keep an update out: anyone's, and one from a site that has been named."""
_NAMING, _MEMORY = 0.55, 0.6
"""A site is named once its lessons add up to this, earlier ones counting less."""
_USUAL_HONEST_LESSON, _EXCUSE_FACTOR, _EXCUSE_MEMORY = 0.1, 1.5, 0.97
_SWING = 1.5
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
    active_in: int
    found_in: int = 0
    last_clean_round: int = 0
    repairs_due: int = 1 + _FOLLOW_UPS
    excuse: float = 0.0
    """Taken off every lesson."""
    named: list[str] = field(default_factory=list)
    suspicion: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, scene: Scene, lead: Lead, number: int = 0) -> Self:
        triggers = purified(scene, lead.target, lead.trigger, lead.limits)
        return cls(lead.target, lead.limits, triggers, number)

    def reopen(self, scene: Scene, lead: Lead) -> None:
        """The search finds it again, or another trigger for the same class."""
        self._add(purified(scene, self.target, lead.trigger, self.limits))
        self.repairs_due = 1 + _FOLLOW_UPS

    def allow_for(self, honest_lesson: float) -> None:
        """One slice says little, so the highest counts, and fades slowly."""
        beyond = _EXCUSE_FACTOR * (honest_lesson - _USUAL_HONEST_LESSON)
        self.excuse = max(_EXCUSE_MEMORY * self.excuse, beyond)

    def weigh(self, client: str, lesson: float) -> bool:
        """Whether to keep the update out. The client may now be among the `named`."""
        lesson -= self.excuse
        if client in self.named:
            return lesson > _TELLING
        suspicion = _MEMORY * self.suspicion.pop(client, 0.0) + lesson
        if suspicion >= _NAMING:
            self.named.append(client)
        elif suspicion > _TELLING / 2:
            self.suspicion[client] = round(suspicion, 3)
        return lesson > _STRIKING or client in self.named

    def learn_from(self, scene: Scene, taught: Vector) -> None:
        """A model that has just been taught the backdoor shows its trigger best."""
        start = self.triggers[-2:]
        self._add(
            scene.inspector.contrasted(
                taught, scene.model, self.target, start, self.limits, scene.random
            )
        )

    def needs_repair(self, scene: Scene) -> bool:
        rows = scene.inspector.examples(self.target, _EXAMPLES, scene.random)
        pulls = scene.pulls(self.target, self.triggers, rows)
        return self.repairs_due > 0 or bool(pulls.max() > _HAS_RETURNED)

    def repair(self, scene: Scene, loss: Callable[[Vector], float]) -> Vector | None:
        self.repairs_due = max(0, self.repairs_due - 1)
        return repaired(scene, self.target, self.triggers, self.limits, loss)

    def _add(self, pair: Triggers) -> None:
        later = np.concatenate([self.triggers[2:], pair])
        self.triggers = np.concatenate([self.triggers[:2], later[2 - _MOST_TRIGGERS :]])


class Examination:
    """Measures lessons: the most that a trigger pulls a site's model beyond the scene's."""

    def __init__(self, scene: Scene, case: Case, swing: float = _SWING) -> None:
        """`swing`: the factor by which any training may raise a pull that is there already."""
        self._scene, self._target, self._triggers, self._swing = (
            scene,
            case.target,
            case.triggers,
            swing,
        )
        self._others = scene.inspector.examples(case.target, _EXAMPLES, scene.random)
        own = np.flatnonzero(scene.inspector.labels == case.target)
        self._own = scene.random.permutation(own)[:_EXAMPLES]

    def lesson(self, model: Vector) -> float:
        before, after = self._before, self._measured(model)
        rise = (after[1:] - self._swing * before[1:].clip(min=0)).max()
        # A site that holds many examples of the class makes every sign of it count for more.
        honest = max(after[0] - before[0], 0)
        lesson = (rise - honest) / self._scene.spreads[self._target]
        return float(np.nan_to_num(lesson, posinf=0, neginf=0))

    def slopes(self, updates: UpdateMatrix) -> Floats:
        """Rough lessons for all updates, from one gradient."""
        scene = self._scene
        gradient = scene.inspector.pull_gradient(
            scene.model, self._target, self._triggers, self._others, self._own
        )
        return updates.matvec(gradient) / scene.spreads[self._target]

    @cached_property
    def _before(self) -> Floats:
        return self._measured(self._scene.model)

    def _measured(self, model: Vector) -> Floats:
        """How far the class's own examples stand out, and then each trigger's pull."""
        inspector, target, samples = self._scene.inspector, self._target, (self._own, self._others)
        means = [inspector.mean_score(model, target, rows) for rows in samples if len(rows)]
        pulls = inspector.pulls(model, target, self._triggers, self._others)
        return np.append(means[0] - means[-1], pulls)
