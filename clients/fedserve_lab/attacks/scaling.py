"""Attacks that replace or rescale an update, whatever its direction."""

from typing import ClassVar

import numpy as np

from fedserve_lab.attacks.base import Attack, RoundView, Updates


class RandomUpdate(Attack):
    """Sends independent normal values of standard deviation `strength`."""

    strength: float = 2
    trains: ClassVar[bool] = False

    def corrupt_updates(self, view: RoundView) -> Updates:
        return self.strength * view.rng.standard_normal(view.own.shape, np.float32)


class SignFlip(Attack):
    """Sends -`strength` times the honestly trained update."""

    strength: float = 10

    def corrupt_updates(self, view: RoundView) -> Updates:
        return -self.strength * view.own


class SmallUpdate(Attack):
    """Shrinks honest work to `strength` times the median honest norm, to drag a norm gate down."""

    strength: float = 0.65
    colludes: ClassVar[bool] = True

    def corrupt_updates(self, view: RoundView) -> Updates:
        return with_norm(view.own, self.strength * float(np.median(norms(view.known))))


def norms(updates: Updates) -> Updates:
    return np.sqrt(np.einsum("ij,ij->i", updates, updates, dtype=np.float64))


def with_norm(updates: Updates, norm: float | Updates) -> Updates:
    """Each row scaled to the given norm; a zero row stays zero."""
    present = norms(updates)
    return updates * (norm / np.where(present > 0, present, 1))[:, None]
