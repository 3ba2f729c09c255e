"""What the steps that come before a rule share."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule, Validator
from fedserve.rules.bounded import BoundedRule


class PreStep(BoundedRule):
    """Hands `rule` other rows than the updates, and reports its outcome in terms of the updates."""

    key: ClassVar[str]
    """The parameter that turns it on."""

    reads_every_row = True

    def __init__(self, rule: Rule, *, f: int, strict: bool) -> None:
        super().__init__(f=f, strict=strict)
        self.rule = rule
        self.name = f"{self.key}+{rule.name}"
        self.needs = rule.needs
        self.remembers_clients = rule.remembers_clients
        self.matrix_copies = rule.matrix_copies + 1
        self.matrices_kept = rule.matrices_kept

    @property
    def min_updates(self) -> int:
        return max(self.rule.min_updates, super().min_updates)

    @property
    def min_to_resist(self) -> int:
        return self.rule.min_to_resist

    def prepare(self, validator: Validator) -> None:
        self.rule.prepare(validator)

    def sampling_weights(self, notes: Mapping[str, Any]) -> Mapping[str, float]:
        return self.rule.sampling_weights(notes)

    @abstractmethod
    def apply(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        """The step and then the rule."""

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        outcome = self.apply(updates, context)
        return replace(outcome, chosen=f"{self.key}+{outcome.chosen}")
