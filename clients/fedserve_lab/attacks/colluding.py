"""Attacks that are crafted from the honest updates."""

from statistics import NormalDist
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedserve_lab.attacks.base import Attack, RoundView, Updates
from fedserve_lab.attacks.scaling import norms


class _Colluding(Attack):
    trains: ClassVar[bool] = False
    colludes: ClassVar[bool] = True


class Alie(_Colluding):
    """A little is enough (Baruch et al., 2019): μ + zσ, with `strength` as a fixed z."""

    strength: float | None = None

    def corrupt_updates(self, view: RoundView) -> Updates:
        z = self.strength
        if z is None:
            honest, supporters = view.n - view.b, view.n // 2 + 1 - view.b
            share = (honest - supporters) / honest if honest else 0
            z = NormalDist().inv_cdf(share) if 0.5 < share < 1 else 1.5
        return _mean(view) + z * _spread(view)


class Ipm(_Colluding):
    """Inner-product manipulation (Xie et al., 2019): -`strength` × μ."""

    strength: float = 2

    def corrupt_updates(self, view: RoundView) -> Updates:
        return -self.strength * _mean(view)


class MinSum(_Colluding):
    """Shejwalkar and Houmansadr (2021): μ + γp, with a sum of squared distances to the honest
    updates no larger than an honest update's own. `strength` multiplies γ."""

    strength: float = 1
    direction: Literal["spread", "mean", "sign"] = "spread"

    def corrupt_updates(self, view: RoundView) -> Updates:
        mean = _mean(view)
        against = _spread(view) if self.direction == "spread" else mean
        if self.direction == "sign":
            against = np.sign(mean)
        if not against.any():
            return mean
        unit = -against / np.linalg.norm(against)
        return mean + self.strength * self._reach(mean - view.known, unit) * unit

    def _reach(self, offsets: Updates, unit: Updates) -> float:
        return norms(offsets).max()


class MinMax(MinSum):
    """As Min-Sum, but no farther from any honest update than two of them are from each other."""

    def _reach(self, offsets: Updates, unit: Updates) -> float:
        along = offsets @ unit
        slack = _squared_distances(offsets).max() - norms(offsets) ** 2
        return (np.sqrt(along**2 + slack.clip(min=0)) - along).min()


class FangKrum(_Colluding):
    """Fang et al. (2020): -λ sign(μ), halving λ until Krum picks it. `strength` multiplies λ."""

    strength: float = 1

    def corrupt_updates(self, view: RoundView) -> Updates:
        mean, (honest, d), b = _mean(view), view.known.shape, view.b
        direction, lengths = -np.sign(mean), norms(view.known)
        along, direction_squared = view.known @ direction, direction @ direction
        distances = np.zeros((honest + b, honest + b))
        distances[:honest, :honest] = among_honest = _squared_distances(mean - view.known)

        scale = lengths.max() / np.sqrt(d)
        if honest > b + 1:
            nearest = np.sort(np.sqrt(among_honest))[:, 1 : honest - 1]
            scale += nearest.sum(axis=1).min() / ((honest - b - 1) * np.sqrt(d))
        neighbours = max(1, honest + b - view.f - 2)
        while scale >= 1e-5:
            to_attack = lengths**2 - 2 * scale * along + scale**2 * direction_squared
            distances[honest:, :honest] = to_attack
            distances[:honest, honest:] = to_attack[:, None]
            scores = np.sort(distances)[:, 1 : neighbours + 1].sum(axis=1)
            if scores.argmin() >= honest:
                break
            scale /= 2
        return self.strength * scale * direction


class FangTrim(_Colluding):
    """Fang et al. (2020), against the median and trimmed mean: each coordinate lies beyond the
    honest extreme that opposes μ, by a factor of up to `strength`. With partial knowledge it lies
    `strength` + 1 to `strength` + 2 standard deviations from μ."""

    strength: Annotated[float, Field(ge=1)] = 2

    def corrupt_updates(self, view: RoundView) -> Updates:
        mean, draws = _mean(view), view.rng.random(view.own.shape, np.float32)
        outward = np.where(mean > 0, -1, 1)
        if view.partial:
            return mean + outward * (self.strength + 1 + draws) * _spread(view)
        extreme = np.where(mean > 0, view.known.min(axis=0), view.known.max(axis=0))
        limit = extreme * np.where(extreme * outward > 0, self.strength, 1 / self.strength)
        return extreme + draws * (limit - extreme)


def _mean(view: RoundView) -> Updates:
    return view.known.mean(axis=0, dtype=np.float64)


def _spread(view: RoundView) -> Updates:
    return view.known.std(axis=0, dtype=np.float64, ddof=min(1, len(view.known) - 1))


def _squared_distances(centred: Updates) -> Updates:
    """From the Gram matrix, which cannot cancel badly for centred float64 rows."""
    gram = centred @ centred.T
    return (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clip(min=0)
