"""Removes a backdoor, at next to no cost to the model's answers on plain examples."""

from collections.abc import Callable, Sequence

import numpy as np

from fedserve.kernels.base import Vector
from fedserve.rules.guard.backdoors.finding import Scene
from fedserve.rules.guard.probe import NOTABLE
from fedserve.triggers import Aims, Triggers, Weighted

_CONTRAST_STEPS, _CONTRAST_EXAMPLES = 16, 8
_STEP_LENGTHS = (1 / 40, 1 / 120, 1 / 400)
"""As shares of the run's progress. A shorter one is tried if the one before does harm."""


def contrasted(
    scene: Scene, models: Sequence[Weighted], target: int, start: Triggers, limits: Sequence[float]
) -> Triggers:
    """A sparse and a dense trigger."""
    start = np.broadcast_to(start, (2, start.shape[-1])).copy()
    return scene.inspector.contrasted(
        models, _pair(target, limits), start, _CONTRAST_STEPS, _CONTRAST_EXAMPLES, scene.random
    )


def _pair(target: int, limits: Sequence[float]) -> Aims:
    """The sparse one is held by its sum alone, and the dense one by its length."""
    radius, length = limits
    return Aims(np.full(2, target), np.array([radius, np.inf]), np.array([radius, length]))


def repaired(
    scene: Scene,
    target: int,
    triggers: Triggers,
    limits: Sequence[float],
    loss: Callable[[Vector], float],
) -> Vector | None:
    """The last two triggers are a `contrasted` pair. None if every try raises the loss notably."""
    before = loss(scene.model)
    for share in _STEP_LENGTHS:
        model = scene.inspector.unlearned(
            scene.against_witness,
            _pair(target, limits),
            triggers,
            share * scene.progress,
            scene.random,
        )
        if loss(model) <= before + NOTABLE * np.abs(before):
            return model
    return None
