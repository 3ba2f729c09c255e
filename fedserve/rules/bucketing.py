"""Bucketing (Karimireddy et al., 2022), a step before a rule."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedserve.errors import ConfigError
from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.pre_step import PreStep


class Bucketing(PreStep):
    """Hands `rule` the means of ⌈n/s⌉ random groups of s updates; the last may be smaller.

    f attackers spoil up to f groups, so the groups must number over 2f and meet the rule's bound.
    """

    key = "bucketing"

    def __init__(self, rule: Rule, *, size: int, f: int, strict: bool) -> None:
        if rule.remembers_clients:
            raise ConfigError(
                f"bucketing cannot come before {rule.name!r}, which keeps a record of each client"
            )
        super().__init__(rule, f=f, strict=strict)
        self.size = size

    @property
    def min_updates(self) -> int:
        return self.size * (super().min_updates - 1) + 1

    @property
    def min_to_resist(self) -> int:
        return self.size * (super().min_to_resist - 1) + 1

    def apply(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        group_of = context.random().permutation(updates.n) // self.size
        sizes = np.bincount(group_of)
        means = updates.means_of(group_of == np.arange(len(sizes))[:, None])
        of_groups = replace(
            context,
            client_ids=[f"group {group}" for group in range(len(sizes))],
            examples=np.bincount(group_of, context.examples).astype(np.float64),
            enrolled_examples=None,
            claimed_examples=None,
        )
        outcome = self.rule.aggregate(means, of_groups)

        def by_row(words: Mapping[int, str]) -> dict[int, str]:
            return {row: words[group] for row, group in enumerate(group_of) if group in words}

        return replace(
            outcome,
            weights=None if outcome.weights is None else (outcome.weights / sizes)[group_of],
            scores=None if outcome.scores is None else np.asarray(outcome.scores)[group_of],
            excluded={row: f"its group: {why}" for row, why in by_row(outcome.excluded).items()},
            standing=by_row(outcome.standing),
        )
