"""Finds the updates that are plainly wrong in this round, and bounds the pull of the others."""

from collections.abc import Sequence
from statistics import median_high, median_low
from typing import NamedTuple

import numpy as np

from fedserve.kernels.base import Floats
from fedserve.rules.clipping import clip_factors
from fedserve.rules.guard.ledger import FLAGRANT, MARGINAL, PLAIN, Record, Strike
from fedserve.rules.guard.limit import FAR, Mask, length_limit
from fedserve.rules.guard.probe import NEGLIGIBLE, Probe
from fedserve.rules.guard.survey import Survey
from fedserve.rules.guard.yardstick import Yardstick

_HARMFUL_RISE = 0.3

_IDLE = "its update is next to nothing; check that it trains the model that it submits"
_CHECK_LABELS = "check its labels, its preprocessing and the sign of its update"
_CHECK_SCALE = "check its inputs' units, its learning rate and any noise, or enrol its size"


class Screening(NamedTuple):
    ratios: Floats
    """Each length over the usual one for the site's size."""
    shrink: Floats
    strikes: dict[int, Strike]


class _Suspicion(NamedTuple):
    excess: float
    """The length over the limit, or 1."""
    is_far: bool
    is_undoing: bool
    earlier_harm: float


def screen(
    survey: Survey, records: Sequence[Record], probe: Probe, yardstick: Yardstick, margin: float
) -> Screening:
    """An unusual update earns a test of its own model, and only a failed test a strike."""
    lengths, effects = survey.lengths, survey.effects
    accused = np.array([bool(record.cause) for record in records])
    # Free riders must not pass for the norm, beside which honest updates would look huge.
    felt = np.hypot(effects.mean, effects.spread) > NEGLIGIBLE**2 * probe.scale
    works = lengths > NEGLIGIBLE * yardstick.length if yardstick.length else felt
    peers = _first_with_any(works & ~accused, ~accused, works, lengths >= 0)
    undoing = (survey.alignments < -yardstick.alignment / 4) & (yardstick.alignment > 0)
    limit = length_limit(survey, peers, ~undoing & ~accused, probe, yardstick, margin)
    far = max(limit, FAR * median_low(lengths[_first_with_any(peers & (lengths <= limit), peers)]))

    strikes = _copies(survey)
    for row in np.flatnonzero((lengths > limit) | undoing).tolist():
        excess = max(1, lengths[row] / limit if limit else 1)
        suspicion = _Suspicion(excess, lengths[row] > far, undoing[row], records[row].harm)
        if strike := _test_alone(survey, row, suspicion, probe, margin):
            strikes[row] = strike

    kept = ~np.isin(range(survey.rows.n), list(strikes))
    peers = _first_with_any(peers & kept, kept, peers)
    usual = median_low(lengths[peers])
    shrink = clip_factors(lengths, max(limit, FAR * usual))
    effort = np.sqrt(survey.rows.squared_norms) * shrink / survey.sizes
    for row in np.flatnonzero(accused & (lengths > FAR * lengths[peers].max())).tolist():
        if row not in strikes or strikes[row].weight < PLAIN:
            strikes[row] = Strike(f"its update is still far too long; {_CHECK_SCALE}", PLAIN)
    idle = effort < NEGLIGIBLE * median_high(effort[peers])
    idle |= [
        record.cause == _IDLE for record in records
    ]  # under a schedule, the others' shrink too
    for row in np.flatnonzero(idle & ~works).tolist():
        strikes[row] = Strike(_IDLE, PLAIN if felt[row] else FLAGRANT)
    return Screening(lengths / (usual or 1), shrink, strikes)


def _test_alone(
    survey: Survey, row: int, suspicion: _Suspicion, probe: Probe, margin: float
) -> Strike | None:
    excess, is_far, is_undoing, earlier_harm = suspicion
    update, is_long = survey.rows.rows[row], excess > 1
    # Right labels are no excuse for length: a boosted backdoor has them too.
    if not (is_long or is_far) and survey.confusions[row] < 0:
        return None
    rise = probe.rise(update)
    long = f"its update is {excess:.3g} times as long as the limit for its size"
    if rise * excess <= _HARMFUL_RISE:  # the longer it is, the less harm it takes
        # Whatever else a very long one carries, the validation data would not show it.
        return Strike(f"{long}; {_CHECK_SCALE}", MARGINAL) if excess > FAR else None
    if excess <= FAR and probe.helps_some_classes(update):  # a specialist harms only the others
        return Strike(f"{long}; {_CHECK_SCALE}", MARGINAL) if is_far else None
    only_overshoots = is_long and survey.harms[row] < 0
    if is_undoing and not (is_far or only_overshoots):
        in_debt = earlier_harm + survey.effects.mean[row] > 0
        reason = f"its update undoes training, and {_alone(rise)}; {_CHECK_LABELS}"
        may_be_chance = survey.confusions[row] < len(probe.sample) ** -0.5
        return Strike(reason, MARGINAL if may_be_chance else FLAGRANT if in_debt else PLAIN)
    weight = FLAGRANT if is_far else MARGINAL if only_overshoots or excess <= margin else PLAIN
    return Strike(f"{long}, and {_alone(rise)}; {_CHECK_SCALE}", weight)


def _copies(survey: Survey) -> dict[int, Strike]:
    """All but the first of equal updates, unless all are equal: colluders count once."""
    marks = [tuple(mark) for mark in np.vstack([survey.by_fold, survey.rows.squared_norms]).T]
    firsts = {mark: row for row, mark in reversed(list(enumerate(marks)))}
    reason = "its update is a copy of another site's; check that it trains on data of its own"
    copies = [row for row, mark in enumerate(marks) if row != firsts[mark] and any(mark[:-1])]
    return dict.fromkeys(copies if len(firsts) > 1 else (), Strike(reason, PLAIN))


def _alone(rise: float) -> str:
    if rise > 1:
        return "on its own more than doubles the validation loss"
    return f"on its own raises the validation loss by {rise:.0%}"


def _first_with_any(*masks: Mask) -> Mask:
    return next(mask for mask in masks if mask.any())
