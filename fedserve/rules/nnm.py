"""Nearest-neighbour mixing (Allouah et al., 2023), a step before any other rule."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule


class NearestNeighbourMixing(Rule):
    """Hands `rule` each update's mean over its n − f nearest, itself included."""

    reads_every_row = True

    def __init__(self, rule: Rule, *, f: int, strict: bool) -> None:
        self.rule = rule
        self.f = f
        self.strict = strict
        self.name = f"nnm+{rule.name}"
        self.needs = rule.needs
        self.matrix_copies = rule.matrix_copies + 1

    @property
    def min_updates(self) -> int:
        return max(self.rule.min_updates, 2 * self.f + 1 if self.strict else 1)

    @property
    def min_to_resist(self) -> int:
        return self.rule.min_to_resist

    def sampling_weights(self, notes: Mapping[str, Any]) -> Mapping[str, float]:
        return self.rule.sampling_weights(notes)

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        count = max(1, updates.n - self.f)
        distances = updates.squared_distances - np.eye(updates.n)  # a row is its own nearest
        nearest = np.argsort(distances, axis=1, kind="stable")[:, :count]
        mixing = np.zeros_like(distances)
        np.put_along_axis(mixing, nearest, 1 / count, axis=1)
        # Honest rows mostly share their neighbours, and then share one vector.
        distinct, which = np.unique(mixing, axis=0, return_inverse=True)
        means = [updates.weighted_sum(weights) for weights in distinct]
        mixed = updates.backend.matrix([means[index] for index in which.ravel()])
        outcome = self.rule.aggregate(mixed, context)
        weights = None if outcome.weights is None else np.asarray(outcome.weights) @ mixing
        return replace(outcome, chosen=f"nnm+{outcome.chosen}", weights=weights)
