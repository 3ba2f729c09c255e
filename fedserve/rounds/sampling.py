"""Seeded choice of a round's clients."""

from collections.abc import Iterable, Mapping

import numpy as np


def sample(
    candidates: Iterable[str], count: int, seed: int, number: int, weights: Mapping[str, float]
) -> list[str]:
    """Depends on its arguments alone, so a restart needs no generator state."""
    ordered = sorted(candidates)
    if len(ordered) <= count:
        return ordered
    # The first finishers of a race between exponential clocks are a draw without replacement.
    finish = np.random.default_rng([seed, number]).exponential(size=len(ordered))
    if weights:
        finish /= [weights.get(client, 1.0) for client in ordered]
    return sorted(ordered[index] for index in np.argsort(finish)[:count])
