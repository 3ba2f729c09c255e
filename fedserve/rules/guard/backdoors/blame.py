"""Finds the updates that teach a removed backdoor again."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fedserve.errors import CannotInspect
from fedserve.kernels.base import Indices, UpdateMatrix, Vector
from fedserve.rules.base import Critic
from fedserve.rules.guard.backdoors.case import Case
from fedserve.rules.guard.backdoors.finding import Scene
from fedserve.rules.guard.ledger import FLAGRANT, SLIGHT, Strike

_STEPS, _FROM_EACH = 12, 12


class Blame(NamedTuple):
    strikes: dict[int, Strike]
    blamed: list[str]
    """Named sites that taught it in this round."""
    newly_named: list[str]


def blame(
    scene: Scene,
    critic: Critic,
    case: Case,
    rows: UpdateMatrix,
    clients: Sequence[str],
    skipped: Mapping[int, Strike],
    number: int,
) -> Blame:
    """The `skipped` rows are not examined."""
    earlier, exam, struck = len(case.named), case.examination(scene), np.zeros(rows.n, bool)
    labels, length = scene.inspector.labels, math.sqrt(np.median(rows.squared_norms))
    everything, own = np.arange(len(labels)), np.flatnonzero(labels == case.target)
    # A repair also takes away any pull that a trigger has by nature, which honest sites restore.
    honest = [_trained(scene, critic, [everything, x], length) for x in (everything, own) if len(x)]
    case.allow_for([exam.lessons(rows.backend.matrix([update]), 0) for update in honest])
    for row in sorted(set(range(rows.n)) - skipped.keys()):
        with suppress(CannotInspect):  # one site's values must not spare the others
            struck[row] = case.weigh(clients[row], exam.lessons(rows, row), number)
    blamed = struck & np.isin(clients, case.named)
    if new := case.named[earlier:]:
        case.learn_from(scene, rows.weighted_sum(blamed / blamed.sum()))
    what = f"a backdoor to class {case.target}"
    sure, unsure = f"its update teaches {what}", f"its update may teach {what}"
    strikes = {
        row: strike._replace(reason=f"it has taught {what}, and {strike.reason}")
        for row, strike in skipped.items()
        if clients[row] in case.named
    } | {
        row: Strike(sure, FLAGRANT) if blamed[row] else Strike(unsure, SLIGHT)
        for row in np.flatnonzero(struck).tolist()
    }
    return Blame(strikes, np.compress(blamed, clients).tolist(), new)


def _trained(scene: Scene, critic: Critic, pools: Sequence[Indices], length: float) -> Vector:
    """An update of that length, from the pools in equal parts. It needs no `train` in the task."""
    update = scene.backend.xp.zeros_like(scene.first)
    for _ in range(_STEPS):
        batch = np.concatenate([scene.random.choice(pool, _FROM_EACH) for pool in pools])
        if (gradient := critic.gradient(scene.moved(update), batch)) is not None:
            update -= _scaled(scene, gradient[: len(update)], length / 4)
    return _scaled(scene, update, length)


def _scaled(scene: Scene, vector: Vector, length: float) -> Vector:
    return vector * np.float32(
        length / (np.sqrt(scene.backend.matrix([vector]).squared_norms[0]) or 1)
    )
