"""How long an update may be before it has to pass a test."""

import math
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats
from fedserve.rules.guard.probe import SIGNIFICANT, Effects, Probe
from fedserve.rules.guard.survey import Survey
from fedserve.rules.guard.yardstick import Yardstick

Mask = NDArray[np.bool_]

FAR = 3.0
"""Honest lengths stay within this factor of their median."""


def length_limit(
    survey: Survey, peers: Mask, unjudged: Mask, probe: Probe, yardstick: Yardstick, margin: float
) -> float:
    """Tight only while the sites and the validation data bear the server's own training out."""
    lengths = survey.lengths
    limit = _end_of_run(lengths[peers], yardstick.length, margin)
    if yardstick.length and not yardstick.confirmed:
        weights = survey.sizes * (peers & (lengths <= limit))
        together = Effects.of(survey.by_fold @ weights, len(probe.sample))
        yardstick.confirmed = bool(together.mean < -SIGNIFICANT * together.error)
        limit *= 1 if yardstick.confirmed else FAR

    def rise(group: Mask) -> float:
        weights = survey.sizes * group
        return probe.rise(survey.rows.weighted_sum(weights / weights.sum())) if group.any() else 0

    long, inside = unjudged & (lengths > limit), peers & (lengths <= limit)
    if long.sum() < max(2, inside.sum() / 2):
        return limit
    chance = SIGNIFICANT * math.sqrt(inside.sum() / len(probe.sample))
    teach_better = survey.confusions[long].sum() < 0 < survey.confusions[inside].sum() - chance
    if teach_better or ((gain := rise(long)) < 0 and gain < rise(inside)):
        return FAR * limit  # many are longer and do better, so it is the limit that is off
    return limit


def _end_of_run(lengths: Floats, own: float, margin: float) -> float:
    """Of lengths that follow on from the server's `own` without a gap."""
    if not own or lengths.min() > FAR * own:  # there is no yardstick, or it is off
        return FAR * median_low(lengths)
    limit = max(margin * own, lengths.min())
    for length in np.sort(lengths):
        if length <= limit:
            limit = max(limit, margin * length)
    inside = lengths[lengths <= limit]
    scatter = inside.max() / (np.median(inside) or 1)  # the more they differ, the more may another
    return max(margin * own, min(margin * inside.max() * scatter, FAR**2 * own))
