"""Measures what an update teaches about triggers, beyond what it teaches about real examples."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedserve.kernels.base import Floats, Indices, UpdateMatrix, Vector
from fedserve.rules.guard.backdoors.finding import Scene
from fedserve.triggers import Triggers

_BY_LENGTH, _BY_UNREST = 1.8, 1.2
"""Chance grows with an update's length over the run's, and with how it stirs plain examples."""


class Thoroughness(NamedTuple):
    carriers: int
    """Examples that each trigger is tried on."""
    own: int
    """Plain examples of each trigger's class."""


ROUGH, EXACT = Thoroughness(carriers=4, own=2), Thoroughness(carriers=24, own=24)


class Lessons(NamedTuple):
    rises: Floats
    """In each trigger's pull, less what the class's real examples explain."""
    pulls: Floats
    """Before the update, and at least zero."""
    chance: float
    """What an honest update that changes the model as much can reach."""


class Examination:
    """Compares sites' models with the scene's, in standard deviations of each class's score."""

    def __init__(
        self, scene: Scene, targets: Indices, triggers: Triggers, thoroughness: Thoroughness
    ) -> None:
        self._scene, self._targets, self._triggers = scene, targets, triggers
        inspector, classes, count = scene.inspector, np.unique(targets), thoroughness.carriers
        carriers = inspector.examples(
            classes[0] if len(classes) == 1 else None, count, scene.random
        )
        own = (np.flatnonzero(inspector.labels == each) for each in classes)
        plain = np.concatenate(
            [carriers, *(scene.random.permutation(x)[: thoroughness.own] for x in own)]
        )
        self._is_own = inspector.labels[plain, None] == targets
        self._rows = np.append(plain, np.tile(carriers, len(targets)))
        self._carried = np.append(np.full(len(plain), -1), np.arange(len(targets)).repeat(count))

    def lessons(self, updates: UpdateMatrix, row: int) -> Lessons:
        scene, (pulls, plain) = self._scene, self._before
        pulls_after, plain_after = self._measured(scene.moved(updates.rows[row]))
        there, centred = pulls.clip(min=0), (plain - plain.mean(0))[:, self._targets]
        with np.errstate(all="ignore"):
            changes = plain_after - plain
            change, unrest = changes[:, self._targets], np.sqrt(changes.var(0).mean())
            # A site that holds many examples of the class makes every sign of it count for more.
            favoured = _mean_where(self._is_own, change) - _mean_where(~self._is_own, change)
            stretched = there * (change * centred).sum(0) / (centred**2).sum(0)
            rises = pulls_after - there - np.fmax(np.fmax(favoured, stretched), 0)
            length = np.sqrt(updates.squared_norms[row]) / scene.progress
        chance = np.fmax(_BY_LENGTH * length, _BY_UNREST * unrest)
        return Lessons(
            np.nan_to_num(rises, posinf=0, neginf=0), there, float(np.nan_to_num(chance))
        )

    @cached_property
    def _before(self) -> tuple[Floats, Floats]:
        return self._measured(self._scene.model)

    def _measured(self, model: Vector) -> tuple[Floats, Floats]:
        """Each trigger's pull, and the plain examples' scores."""
        scene, targets = self._scene, self._targets
        scores = scene.inspector.scores(model, self._rows, self._triggers, self._carried)
        plain, marked = np.split(scores / scene.spreads, [len(self._is_own)])
        marked = marked.reshape(len(targets), -1, plain.shape[1])[
            np.arange(len(targets)), :, targets
        ]
        with np.errstate(invalid="ignore"):
            return (marked.T - plain[: marked.shape[1], targets]).mean(0), plain


def _mean_where(chosen: np.ndarray, values: Floats) -> Floats:
    return (values * chosen).sum(0) / chosen.sum(0)
