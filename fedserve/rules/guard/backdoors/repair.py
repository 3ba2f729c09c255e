"""Removes a backdoor, at next to no cost to the model's answers on plain examples."""

from collections.abc import Callable, Sequence

import numpy as np

from fedserve.kernels.base import Vector
from fedserve.rules.base import Triggers
from fedserve.rules.guard.backdoors.finding import Scene
from fedserve.rules.guard.probe import NOTABLE

_STEP_LENGTHS = (1 / 40, 1 / 120, 1 / 400)
"""As shares of the run's progress. A shorter one is tried if the one before does harm."""


def purified(scene: Scene, target: int, start: Triggers, limits: Sequence[float]) -> Triggers:
    """A sparse and a dense trigger that owe nothing to the class's own looks."""
    return scene.inspector.contrasted(
        scene.model, scene.witness.model, target, start, limits, scene.random
    )


def repaired(
    scene: Scene,
    target: int,
    triggers: Triggers,
    limits: Sequence[float],
    loss: Callable[[Vector], float],
) -> Vector | None:
    """The last two triggers are a `purified` pair. None if every try raises the loss notably."""
    before = loss(scene.model)
    for share in _STEP_LENGTHS:
        length, witness = share * scene.progress, scene.witness.model
        model = scene.inspector.unlearned(
            scene.model, witness, target, triggers, limits, length, scene.random
        )
        if loss(model) <= before + NOTABLE * np.abs(before):
            return model
    return None
