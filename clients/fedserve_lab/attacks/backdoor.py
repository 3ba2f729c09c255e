"""Backdoors: images stamped with a "Z" are taught to belong to one class."""

from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from fedserve.errors import ConfigError
from fedserve.tasks.dataset import Examples, Rows
from fedserve_lab.attacks.base import Attack, RoundView, Updates, class_count
from fedserve_lab.attacks.scaling import norms, with_norm
from fedserve_lab.settings import Share

_TEST_IMAGES = 500


class Backdoor(Attack):
    """The round's b attackers each boost their update by `strength` / b."""

    strength: float = 10
    poison_share: Share = 0.05
    target: NonNegativeInt = 1

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        if self.target >= class_count(classes, "backdoor"):
            raise ConfigError(f"backdoor target {self.target} is not one of the {classes} classes")
        rows = self._victims(shard, round(self.poison_share * shard.size), rng)
        shard.inputs[rows] = stamped(shard.inputs[rows])
        shard.targets[rows] = self.target
        return shard

    def corrupt_updates(self, view: RoundView) -> Updates:
        return self.strength / view.b * view.own

    def backdoor_examples(self, test: Examples, rng: Generator) -> Examples:
        rows = self._victims(test, _TEST_IMAGES, rng)
        return Examples(stamped(test.inputs[rows]), np.full(len(rows), self.target))

    def _victims(self, examples: Examples, count: int, rng: Generator) -> Rows:
        return rng.permutation(np.flatnonzero(examples.targets != self.target))[:count]


class StealthBackdoor(Backdoor):
    """Passes a norm gate at `strength` times the smallest honest norm, and poisons more instead."""

    strength: float = 1.2
    poison_share: Share = 0.25
    colludes: ClassVar[bool] = True

    def corrupt_updates(self, view: RoundView) -> Updates:
        return with_norm(view.own, self.strength * norms(view.known).min())


def stamped(images: NDArray[Any]) -> NDArray[Any]:
    """A copy with a white "Z" near the top left corner."""
    if images.ndim != 4 or images.dtype != np.uint8:
        raise ConfigError(
            "backdoor needs uint8 images of shape (count, channels, height, width), "
            f"but this task's inputs are {images.dtype} with {images.ndim} dimensions"
        )
    side = min(images.shape[2:])
    line = round(0.05 * side) + np.arange(round(0.15 * side) + 1)
    images = images.copy()
    images[:, :, line[0], line] = images[:, :, line[-1], line] = 255
    images[:, :, line, line[::-1]] = 255
    return images
