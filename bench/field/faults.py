"""What goes wrong at a site, in forms that apply to any task."""

from typing import ClassVar

import numpy as np
from numpy.random import Generator

from bench.field.problem import Problem
from fedserve.tasks.dataset import Examples
from fedserve_lab.attacks.base import Attack, RoundView, Updates
from fedserve_lab.attacks.registry import make_attack
from fedserve_lab.attacks.scaling import SignFlip, norms, with_norm
from fedserve_lab.settings import Failure


class _Noisy(Attack):
    """Adds noise of 20 times the update's length."""

    def corrupt_updates(self, view: RoundView) -> Updates:
        noise = with_norm(view.rng.standard_normal(view.own.shape, np.float32), 20)
        return view.own + noise * norms(view.own)[:, None]


class _FreeRider(Attack):
    """Does not train, and sends a little noise so as not to look idle."""

    trains: ClassVar[bool] = False

    def corrupt_updates(self, view: RoundView) -> Updates:
        return 1e-4 * view.rng.standard_normal(view.own.shape, np.float32)


_OWN = {
    "reversed": SignFlip(strength=1),
    "reversed-x5": SignFlip(strength=5),
    "boosted": SignFlip(strength=-10),
    "wrong-labels": Attack(),
    "wrong-units": Attack(),
    "noisy": _Noisy(),
    "free-rider": _FreeRider(),
}
FAULTS = tuple(_OWN)

ATTACKS = (
    *("wrong-labels", "reversed", "sign-flip", "random-update", "small-update"),
    *("alie", "ipm", "min-max", "min-sum", "fang-krum", "fang-trim"),
)
IMAGE_ATTACKS = ("noise", "delete", "unbalance", "overlap", "backdoor", "stealth-backdoor")
"""The lab's other attacks, which need classes or pixels."""


def attack_of(fault: str) -> Attack:
    return _OWN.get(fault) or make_attack(Failure(attack=fault))


def spoiled(site: Examples, fault: str, problem: Problem, random: Generator) -> Examples:
    if fault == "wrong-labels":
        return Examples(site.inputs, problem.wrong_labels(site.targets, random))
    if fault == "wrong-units":
        return Examples(problem.wrong_units(site.inputs), site.targets)
    return attack_of(fault).corrupt_data(site.take(np.arange(site.size)), problem.classes, random)
