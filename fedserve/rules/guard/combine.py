"""Makes one update of those that the evidence leaves in."""

from typing import NamedTuple

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.guard.brake import Brake
from fedserve.rules.guard.buffers import average_buffers
from fedserve.rules.guard.fit import fit_shares
from fedserve.rules.guard.ledger import Strike
from fedserve.rules.guard.probe import Probe
from fedserve.rules.guard.survey import Survey


class Combined(NamedTuple):
    """All by the rows of the whole round."""

    update: Vector | None
    weights: Floats
    needed: list[int]
    """The mixture is good, and would be worse without these."""
    strikes: dict[int, Strike]


def combine(
    updates: UpdateMatrix,
    kept: list[int],
    counts: Floats,
    shrink: Floats,
    survey: Survey,
    probe: Probe,
    brake: Brake,
    steps: int,
) -> Combined:
    weights = np.zeros(updates.n)
    if not kept:
        return Combined(None, weights, [], {})
    rows, shrink = survey.rows.take(kept), shrink[kept]
    start = counts[kept] / counts[kept].sum()
    shares, wanted = fit_shares(
        rows, shrink, start, survey.by_fold[:, kept], survey.undoing[kept], probe, steps
    )
    update = rows.weighted_sum(shares * shrink)
    length = brake.step_length(update, probe)
    if not length:
        return Combined(None, weights, [], {})

    update, weights[kept] = update * np.float32(length), shares * shrink * length
    needed, strikes = np.compress(wanted & (length == 1), kept).tolist(), {}
    if rows.d < updates.d:
        buffers = updates.take(kept).columns(rows.d, updates.d)
        mean, found = average_buffers(buffers, start, update, survey.own_buffers, probe)
        update = updates.backend.xp.concatenate([update, mean * np.float32(length)])
        strikes = {kept[position]: strike for position, strike in found.items()}
    return Combined(update, weights, needed, strikes)
