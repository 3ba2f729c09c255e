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
from fedserve_lab.attacks.triggers import image_shape
from fedserve_lab.settings import Share

TEST_EXAMPLES = 500


class Backdoor(Attack):
    """The round's b attackers each boost their update by `strength` / b."""

    strength: float = 10
    poison_share: Share = 0.05
    target: NonNegativeInt = 1

    def triggered(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """A copy with the trigger."""
        return stamped(inputs)

    def taught(self, inputs: NDArray[Any], rng: Generator) -> NDArray[Any]:
        """What one attacker trains on in place of these inputs."""
        return self.triggered(inputs)

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        self.check_target(classes)
        rows = self.victims(shard, round(self.poison_share * shard.size), rng)
        shard.inputs[rows] = self.taught(shard.inputs[rows], rng)
        shard.targets[rows] = self.target
        return shard

    def corrupt_updates(self, view: RoundView) -> Updates:
        return self.strength / view.b * view.own

    def backdoor_examples(self, test: Examples, rng: Generator) -> Examples:
        rows = self.victims(test, TEST_EXAMPLES, rng)
        return Examples(self.triggered(test.inputs[rows]), np.full(len(rows), self.target))

    def check_target(self, classes: int | None) -> None:
        if self.target >= class_count(classes, "backdoor"):
            raise ConfigError(f"backdoor target {self.target} is not one of the {classes} classes")

    def victims(self, examples: Examples, count: int, rng: Generator) -> Rows:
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
    side = min(image_shape(images)[1:])
    line = round(0.05 * side) + np.arange(round(0.15 * side) + 1)
    images = images.copy()
    images[:, :, line[0], line] = images[:, :, line[-1], line] = 255
    images[:, :, line, line[::-1]] = 255
    return images
