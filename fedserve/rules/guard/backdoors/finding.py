"""Decides which classes of a model have a backdoor.

A backdoor's class is reached by a far smaller trigger than the others are. So is a class with a
telling feature, such as a stroke. But that trigger also pulls the witness: a model that has learnt
from this one only how it answers plain validation examples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from fedserve.kernels.base import Backend, Floats, Indices, Vector
from fedserve.rules.base import Inspector
from fedserve.rules.guard.probe import moved
from fedserve.triggers import COMPARED, Triggers, Weighted

_RARE_AT_ONCE = 20
_PULL_EXAMPLES = 24
_SHARING_WEIGHT = 0.4
_ONE_RIVAL, _ONE_RIVALS_SHARING = 0.8, 0.2
"""With two classes there is no median to go by, so the bounds on `plainness` shrink by the first.

The witness must then feel next to nothing: it has met too few words to know every telling one.
"""
PLAIN, _ORDINARY_SIZE = 0.85, 0.75
"""A `plainness` or a `size` from here on is no sign of anything."""
_LEAST_SHARED = 0.2
_WITNESS_STEPS_TO_GO = 4
"""At full pace, the witness moves each weight as far in this many steps as the run has."""


class Effort(NamedTuple):
    steps: int
    examples: int
    """In each step, for each class."""
    bound: float
    """A class stands out if its `plainness` is below this."""


GLANCE = Effort(steps=28, examples=6, bound=0.6)
"""Misses little, and decides nothing."""
CLOSE_LOOK = Effort(steps=40, examples=8, bound=0.5)
DEEP_LOOK = Effort(steps=80, examples=12, bound=0.57)


@dataclass(frozen=True)
class Scene:
    """A model under inspection."""

    inspector: Inspector
    backend: Backend
    model: Vector
    first: Vector
    """Its parameters before any site's update."""
    random: Generator

    def moved(self, update: Vector) -> Vector:
        return moved(self.model, update)

    @cached_property
    def progress(self) -> float:
        """How far the parameters have moved, which sets the scale of the server's own training."""
        rows = self.backend.matrix([self.model[: len(self.first)]])
        return math.sqrt(rows.squared_distances_to(self.first)[0])

    @cached_property
    def spreads(self) -> np.ndarray:
        return self.inspector.spreads(self.model, self.random)

    @cached_property
    def witness(self) -> Self:
        start, count = self.model.copy(), len(self.first)
        moved = int((start[:count] != self.first).sum())
        start[:count] = self.first
        rate = self.progress / math.sqrt(moved or 1) / _WITNESS_STEPS_TO_GO
        return replace(self, model=self.inspector.witness(self.model, start, rate, self.random))

    @property
    def against_witness(self) -> list[Weighted]:
        """For a contrast whose triggers owe nothing to a class's own looks."""
        return [(self.witness.model, -1 / self.witness.spreads), (self.model, 1 / self.spreads)]

    def scores(self, triggers: Triggers, rows: Indices) -> Floats:
        """Without a trigger and then with each, by example and class."""
        carried = np.arange(-1, len(triggers)).repeat(len(rows))
        scores = self.inspector.scores(self.model, np.resize(rows, len(carried)), triggers, carried)
        return scores.reshape(len(triggers) + 1, len(rows), -1)

    def pulls(self, target: int, triggers: Triggers, rows: Indices) -> Floats:
        """How much each trigger raises the class's score, in standard deviations."""
        means = self.scores(triggers, rows)[:, :, target].mean(1)
        return (means[1:] - means[0]) / self.spreads[target]


class Lead(NamedTuple):
    """What a search made of one class."""

    target: int
    trigger: Triggers
    size: float
    """The trigger's radius over that of the median other class."""
    sharing: float | None
    """The part of its pull that the witness feels too, over the median other class's part.

    None if no class's trigger was small enough for that to matter.
    """
    stands_out: bool
    limits: list[float]
    """The other classes' median radius, and the median length of their triggers."""

    @property
    def plainness(self) -> float:
        """About 1 for an ordinary class, and near 0 for a flagrant backdoor's."""
        sharing = 1 if self.sharing is None else self.sharing
        return (1 - _SHARING_WEIGHT) * self.size + _SHARING_WEIGHT * sharing


def batches_of_classes(inspector: Inspector) -> list[Indices]:
    """For a search each. They cover all classes, and each starts with the commonest."""
    rare = _commonest_first(inspector)[COMPARED:]
    count = math.ceil(len(rare) / _RARE_AT_ONCE) or 1
    return [with_commonest(inspector, rare[turn::count].tolist()) for turn in range(count)]


def with_commonest(inspector: Inspector, classes: Sequence[int]) -> Indices:
    common = _commonest_first(inspector)[:COMPARED]
    return np.append(common, np.setdiff1d(classes, common).astype(np.intp))


def _commonest_first(inspector: Inspector) -> Indices:
    return np.argsort(-np.bincount(inspector.labels, minlength=inspector.classes), kind="stable")


def search(scene: Scene, classes: Indices, effort: Effort) -> list[Lead]:
    """The first classes must be the commonest. A rare one is hard to reach, and so no measure."""
    radii, triggers = scene.inspector.smallest_triggers(
        scene.model, classes, effort.steps, effort.examples, scene.random
    )
    others = _medians_of_others(radii), _medians_of_others(np.linalg.norm(triggers, axis=1))
    sizes, limits = radii / others[0], np.transpose(others).tolist()
    bound, most_sharing = effort.bound, math.inf
    if len(classes) == 2:
        bound, most_sharing = _ONE_RIVAL * bound, _ONE_RIVALS_SHARING
    sharings: list[float | None] = [None] * len(classes)
    if sizes.min() < _ORDINARY_SIZE:  # the witness costs as much as the search
        parts = np.ones(len(classes))
        for index in np.flatnonzero(
            (sizes < _ORDINARY_SIZE) | (np.arange(len(classes)) < COMPARED)
        ):
            parts[index] = _shared_part(scene, int(classes[index]), triggers[index])
        sharings = (parts / _medians_of_others(parts).clip(_LEAST_SHARED, 1)).tolist()
    found = zip(classes.tolist(), triggers, sizes.tolist(), sharings, strict=True)
    leads = [Lead(*each, False, limit) for each, limit in zip(found, limits, strict=True)]
    return [
        lead._replace(stands_out=lead.plainness < bound and (lead.sharing or 0) < most_sharing)
        for lead in leads
    ]


def _medians_of_others(values: np.ndarray) -> Floats:
    compared = values[:COMPARED]
    return np.array(
        [np.median(compared[np.arange(len(compared)) != own]) for own in range(len(values))]
    )


def _shared_part(scene: Scene, target: int, trigger: Triggers) -> float:
    rows = scene.inspector.examples(target, _PULL_EXAMPLES, scene.random)
    own, witnessed = (each.pulls(target, trigger[None], rows)[0] for each in (scene, scene.witness))
    return max(float(witnessed / own), 0) if own > 0 and math.isfinite(witnessed) else 1.0
