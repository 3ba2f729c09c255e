"""Exact composition of Gaussian mechanisms (Dong, Roth and Su, "Gaussian Differential Privacy").

A round with noise multiplier z has the cost 1/z². Costs add up, and their sum is the μ² of one
Gaussian mechanism. No gain from sampling is claimed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from fedserve.config import RunConfig

_SLACK = 1e-9  # so that rounding in a sum of costs takes no site's last round from it


def _delta(epsilon: float, mu: float) -> float:
    from scipy.special import log_ndtr

    upper, lower = log_ndtr([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
    return math.exp(upper) * -math.expm1(min(0.0, epsilon + lower - upper))


def _boundary(is_below: Callable[[float], bool]) -> tuple[float, float]:
    """The two neighbouring positive numbers at which the answer changes."""
    low, high = 0.0, 1.0
    while is_below(high):
        low, high = high, 2 * high
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return low, high


@lru_cache(maxsize=4096)
def epsilon_of(cost: float, delta: float) -> float:
    mu = math.sqrt(cost)
    if mu == 0 or _delta(0, mu) <= delta:
        return 0.0
    return _boundary(lambda epsilon: _delta(epsilon, mu) > delta)[1]


@lru_cache(maxsize=64)
def cost_of(epsilon: float, delta: float) -> float:
    return _boundary(lambda mu: _delta(epsilon, mu) <= delta)[0] ** 2


@dataclass(frozen=True)
class Mechanism:
    clip: float
    noise_multiplier: float
    delta: float
    limit: float | None
    """The ε that no site may exceed."""

    @classmethod
    def of(cls, config: RunConfig) -> Self | None:
        if (given := config.privacy) is None:
            return None
        multiplier = given.noise_multiplier
        if multiplier is None:
            rounds = given.rounds_per_site or config.rounds
            assert given.epsilon and rounds
            multiplier = math.sqrt(rounds / cost_of(given.epsilon, given.delta)) * (1 + _SLACK)
        return cls(given.clip, multiplier, given.delta, given.epsilon)

    @property
    def cost(self) -> float:
        return self.noise_multiplier**-2

    def allows_round_after(self, spent: float) -> bool:
        return self.limit is None or spent + self.cost <= cost_of(self.limit, self.delta)
