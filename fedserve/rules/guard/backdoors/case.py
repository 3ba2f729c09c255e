"""One backdoor, from the round in which it is found until nobody has taught it for a long time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedserve.kernels.base import Vector
from fedserve.rules.base import Triggers
from fedserve.rules.guard.backdoors.finding import Lead, Scene
from fedserve.rules.guard.backdoors.repair import purified, repaired

# Pulls are in standard deviations of the class's score.
_STRIKING, _TELLING = 0.3, 0.15
"""Lessons that keep an update out: anyone's, and one from a site that has been named."""
_NAMING, _MEMORY = 0.55, 0.6
"""A site is named once its lessons add up to this, earlier ones counting less."""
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
    found_in: int
    last_clean_round: int
    limits: list[float]
    triggers: Triggers
    """Sparse and dense ones in turn. The first two stay, and later ones make room for newer."""
    active_in: int
    repairs_due: int = 1 + _FOLLOW_UPS
    named: list[str] = field(default_factory=list)
    suspicion: dict[str, float] = field(default_factory=dict)

    @classmethod
    def opened(cls, scene: Scene, lead: Lead, number: int, last_clean_round: int) -> Self:
        triggers = purified(scene, lead.target, lead.trigger, lead.limits)
        return cls(lead.target, number, last_clean_round, list(lead.limits), triggers, number)

    def reopen(self, scene: Scene, lead: Lead) -> None:
        """The search finds it again, or another trigger for the same class."""
        self._add(purified(scene, self.target, lead.trigger, self.limits))
        self.repairs_due = 1 + _FOLLOW_UPS

    def examiner(self, scene: Scene) -> Callable[[Vector], float]:
        """A site's model -> its lesson: the most that a trigger pulls it beyond the scene's."""
        inspector, target = scene.inspector, self.target
        rows = inspector.examples(target, _EXAMPLES, scene.random)
        own = scene.random.permutation(np.flatnonzero(inspector.labels == target))[:_EXAMPLES]

        def measured(model: Vector) -> list[float]:
            """How far the class's own examples stand out, and then each trigger's pull."""
            means = [inspector.mean_score(model, target, each) for each in (own, rows) if len(each)]
            return [means[0] - means[-1], *inspector.pulls(model, target, self.triggers, rows)]

        before = np.array(measured(scene.model))

        def lesson(model: Vector) -> float:
            after = np.array(measured(model))
            # What is left of a trigger's pull swings with any training.
            rise = (after[1:] - _SWING * before[1:].clip(min=0)).max()
            # A site that holds many examples of the class makes every sign of it count for more.
            honest = max(after[0] - before[0], 0)
            return float(np.nan_to_num((rise - honest) / scene.spreads[target], posinf=0, neginf=0))

        return lesson

    def weigh(self, client: str, lesson: float) -> bool:
        """Whether to keep the update out. The client may now be among the `named`."""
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
