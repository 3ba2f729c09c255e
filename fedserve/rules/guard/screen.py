"""Finds the updates that are plainly wrong in this round, and bounds the pull of the others."""

from collections.abc import Sequence
from statistics import median_high, median_low
from typing import NamedTuple

import numpy as np

from fedserve.kernels.base import Floats, Mask
from fedserve.rules.clipping import clip_factors
from fedserve.rules.guard.ledger import FLAGRANT, PLAIN, Record, Strike
from fedserve.rules.guard.limit import FAR, length_limit, plain_limit
from fedserve.rules.guard.probe import NEGLIGIBLE, Probe
from fedserve.rules.guard.survey import Survey
from fedserve.rules.guard.trial import CHECK_SCALE, Trial
from fedserve.rules.guard.yardstick import Yardstick

_IDLE = "its update is next to nothing; check that it trains the model that it submits"


class Screening(NamedTuple):
    ratios: Floats
    """Each length over the usual one for the site's size."""
    shrink: Floats
    strikes: dict[int, Strike]
    plain_lengths: Floats
    """Zero for those that needed the benefit of the doubt."""


def screen(
    survey: Survey, records: Sequence[Record], probe: Probe, yardstick: Yardstick, margin: float
) -> Screening:
    lengths, effects, undoing = survey.lengths, survey.effects, survey.undoing
    accused = survey.accused
    # Free riders must not pass for the norm, beside which honest updates would look huge.
    felt = np.hypot(effects.mean, effects.spread) > NEGLIGIBLE**2 * probe.scale
    works = lengths > NEGLIGIBLE * yardstick.length if yardstick.length else felt
    peers = _first_with_any(works & ~accused, ~accused, works, lengths >= 0)
    limit = length_limit(survey, peers, ~undoing & ~accused, probe, yardstick, margin)
    is_plain = ~accused & (lengths <= plain_limit(lengths[peers], yardstick.length, margin))

    # A site that the model serves badly keeps its length while the others' shrink. Left out for
    # that, it would be served worse still.
    earlier = np.array([record.longest for record in records])
    limits = np.clip(margin * earlier, limit, FAR * limit)
    usual = median_low(lengths[_first_with_any(peers & (lengths <= limit), peers)])
    far = np.maximum(limits, FAR * np.clip(earlier, usual, FAR * usual))

    strikes = _copies(survey)
    for row in np.flatnonzero((lengths > limits) | undoing).tolist():
        trial = Trial(survey, probe, row, max(1, lengths[row] / limits[row]) if limit else 1)
        found = [
            trial.for_length(lengths[row] / far[row], margin) if trial.excess > 1 else None,
            trial.for_undoing(records[row].harm) if undoing[row] else None,
            strikes.get(row),
        ]
        if any(found):
            strikes[row] = max(filter(None, found), key=lambda strike: strike.weight)

    kept = ~np.isin(range(survey.rows.n), list(strikes))
    peers = _first_with_any(peers & kept, kept, peers)
    usual, longest = median_low(lengths[peers]), lengths[peers].max()
    shrink = clip_factors(lengths, np.maximum(limits, FAR * usual))
    for row in np.flatnonzero(accused & (lengths > FAR * longest) & (lengths > earlier)).tolist():
        if row not in strikes or strikes[row].weight < PLAIN:
            strikes[row] = Strike(f"its update is still far too long; {CHECK_SCALE}", PLAIN)
    effort = np.sqrt(survey.rows.squared_norms) * shrink / survey.sizes
    was_idle = [record.cause == _IDLE for record in records]  # a schedule shrinks the others' too
    idle = ~works & ((effort < NEGLIGIBLE * median_high(effort[peers])) | was_idle)
    for row in np.flatnonzero(idle).tolist():
        strikes[row] = Strike(_IDLE, PLAIN if felt[row] else FLAGRANT)
    return Screening(lengths / (usual or 1), shrink, strikes, lengths * (is_plain & kept))


def _copies(survey: Survey) -> dict[int, Strike]:
    """All but the first of equal updates, unless all are equal: colluders count once."""
    marks = [tuple(mark) for mark in np.vstack([survey.by_fold, survey.rows.squared_norms]).T]
    firsts = {mark: row for row, mark in reversed(list(enumerate(marks)))}
    reason = "its update is a copy of another site's; check that it trains on data of its own"
    copies = [row for row, mark in enumerate(marks) if row != firsts[mark] and any(mark[:-1])]
    return dict.fromkeys(copies if len(firsts) > 1 else (), Strike(reason, PLAIN))


def _first_with_any(*masks: Mask) -> Mask:
    return next(mask for mask in masks if mask.any())
