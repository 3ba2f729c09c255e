"""Judges each update on its own against the validation data: the default under privacy.

What becomes of an update depends only on that site's updates, the committed models and the server's
data. So one site moves the result by no more than its own clipped update.
"""

import math

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Critic, Outcome, RoundContext, Rule
from fedserve.rules.clipping import clip_factors
from fedserve.rules.guard.probe import Effects
from fedserve.rules.trusted import parameters_of

_FOLDS, _MOST_EXAMPLES = 8, 2048
# Harm is the slope of the loss, in its standard deviations over the examples.
_TOLERATED_HARM = 0.05  # at zero, half of the honest updates near an optimum would be lost
_LARGEST_HARM, _LARGEST_CREDIT = 1.0, 0.2
_MEMORY = 0.75  # of a site's record, from one of its updates to the next
_NUDGE = 0.25  # of a clipped update, to tell its direction where there is no gradient
_HARM_BY_SCORE = 0.1


class ScreenEach(Rule):
    name = "screen-each"
    needs = "validation"
    remembers_clients = True

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        """Without privacy, the clip is the median length, and the mean is over those it keeps."""
        lengths = np.sqrt(updates.squared_norms)
        shrink = clip_factors(lengths, float(np.median(lengths)))
        outcome = self.screen(updates, context, shrink)
        trust = np.asarray(outcome.weights)
        if not trust.any():
            return Outcome(None, self.name, weights=trust, alert="every update would do harm")
        outcome.weights = trust * shrink / trust.sum()
        outcome.update = updates.weighted_sum(outcome.weights)
        return outcome

    def screen(self, updates: UpdateMatrix, context: RoundContext, shrink: Floats) -> Outcome:
        """Its weights are 1 for the updates to use, and 0 for the others."""
        harms = _slopes(updates, context)
        harms = _by_score(updates, context, shrink) if harms is None else harms
        records, trust = context.notes.setdefault(self.name, {}), np.zeros(updates.n)
        for row, harm in enumerate(harms.clip(-_LARGEST_CREDIT, _LARGEST_HARM).tolist()):
            total, squares = records.get(context.client_ids[row], (0.0, 0.0))
            total, squares = _MEMORY * total + harm, _MEMORY**2 * squares + 1
            records[context.client_ids[row]] = [round(total, 4), round(squares, 4)]
            trust[row] = total / math.sqrt(squares) <= _TOLERATED_HARM
        why = "this site's recent updates raise the validation loss"
        return Outcome(None, self.name, weights=trust, passed_over=why)


def _slopes(updates: UpdateMatrix, context: RoundContext) -> Floats | None:
    if not isinstance(critic := context.validator, Critic):
        return None
    sample = context.random().permutation(len(critic.strata))[:_MOST_EXAMPLES]
    folds = np.array_split(sample, np.clip(len(sample) // 4, 1, _FOLDS))
    if (kinds := critic.slopes(context.model, folds, parameters_of(updates, context))) is None:
        return None
    mean, spread, _ = Effects.of(kinds[0], len(sample))
    return np.divide(mean, spread, out=np.sign(mean), where=spread > 0)


def _by_score(updates: UpdateMatrix, context: RoundContext, shrink: Floats) -> Floats:
    """Whether a little of the update scores worse than a little of its opposite."""
    validator, harms = context.validator, np.zeros(updates.n)
    assert validator
    for row, update in enumerate(updates.rows):
        nudge = update * np.float32(_NUDGE * shrink[row])
        along, against = (validator.score(context.model + x) for x in (nudge, -nudge))
        harms[row] = _HARM_BY_SCORE * ((along < against) - (along > against))
    return harms
