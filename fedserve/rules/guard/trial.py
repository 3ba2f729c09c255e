"""Tries an unusual update on its own. Only a failed trial earns a strike."""

from dataclasses import dataclass
from functools import cached_property

from fedserve.rules.guard.ledger import FLAGRANT, MARGINAL, PLAIN, Strike
from fedserve.rules.guard.limit import FAR, LONG
from fedserve.rules.guard.probe import NOTABLE, SIGNIFICANT, Probe
from fedserve.rules.guard.survey import Survey

_HARMFUL_RISE = 0.3

CHECK_SCALE = "check its inputs' units, its learning rate and any noise, or enrol its size"
_CHECK_LABELS = "check its labels, its preprocessing and the sign of its update"


@dataclass
class Trial:
    survey: Survey
    probe: Probe
    row: int
    excess: float
    """The length over the limit, or 1."""

    def for_length(self, remoteness: float, margin: float) -> Strike | None:
        """`remoteness` is the length over what hardly any honest update reaches.

        Right labels are no excuse here: a boosted backdoor has them too.
        """
        reason = f"its update is {self.excess:.3g} times as long as the limit for its size"
        if not self._is_harmful:
            # Whatever else a very long one carries, the validation data would not show it.
            return Strike(f"{reason}; {CHECK_SCALE}", MARGINAL) if self.excess > FAR else None
        if remoteness > 1:
            is_gross = remoteness > LONG or not self._only_overshoots
            weight = (MARGINAL, PLAIN, FLAGRANT)[int(is_gross) + (not self._is_specialist)]
        elif self._is_specialist:
            return None
        else:
            weight = MARGINAL if self._only_overshoots or self.excess <= margin else PLAIN
        return Strike(f"{reason}, and {self._effect}; {CHECK_SCALE}", weight)

    def for_undoing(self, earlier_harm: float) -> Strike | None:
        survey, row = self.survey, self.row
        in_debt, confusion = earlier_harm + survey.effects.mean[row] > 0, survey.confusions[row]
        if (confusion < 0 and not in_debt) or self._only_overshoots:
            return None
        is_uphill = survey.harms[row] > SIGNIFICANT * survey.effects.error[row]
        if not (self._is_harmful or (is_uphill and self._rise > NOTABLE)) or self._is_specialist:
            return None
        may_be_chance = confusion < len(self.probe.sample) ** -0.5
        is_flagrant = self._is_harmful and in_debt and not may_be_chance
        reason = f"its update undoes training, and {self._effect}; {_CHECK_LABELS}"
        return Strike(reason, FLAGRANT if is_flagrant else MARGINAL)

    @cached_property
    def _rise(self) -> float:
        return self.probe.rise(self.survey.rows.rows[self.row])

    @property
    def _is_harmful(self) -> bool:
        """The longer it is, the less harm it takes."""
        return self._rise * self.excess > _HARMFUL_RISE

    @cached_property
    def _is_specialist(self) -> bool:
        """Such a site harms only the classes that it lacks."""
        return self.excess <= FAR and self.probe.helps_some_classes(self.survey.rows.rows[self.row])

    @property
    def _only_overshoots(self) -> bool:
        slope = min(self.survey.harms[self.row], self.survey.effects.mean[self.row])
        return bool(self.excess > 1 and slope < 0)

    @property
    def _effect(self) -> str:
        if self._rise > 1:
            return "on its own more than doubles the validation loss"
        return f"on its own raises the validation loss by {self._rise:.0%}"
