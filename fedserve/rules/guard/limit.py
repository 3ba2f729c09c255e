"""How long an update may be before it has to pass a test."""

import math
from statistics import median_low

import numpy as np

from fedserve.kernels.base import Floats, Mask
from fedserve.rules.guard.probe import SIGNIFICANT, Effects, Probe
from fedserve.rules.guard.survey import Survey
from fedserve.rules.guard.yardstick import Yardstick

LONG, FAR = 1.5, 3.0
"""Most honest lengths stay within the first factor of their median, and nearly all the second."""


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
        if not yardstick.confirmed:
            limit = max(limit, FAR * margin * yardstick.length)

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


def plain_limit(lengths: Floats, own: float, margin: float) -> float:
    """What needs no benefit of the doubt. The server's `own` length says whose are the norm."""
    if not own:
        return FAR * median_low(lengths)
    usual = lengths[lengths <= margin * own]
    return max(margin * own, LONG * median_low(usual) if len(usual) else 0)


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
