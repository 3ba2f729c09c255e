"""Label flipping and the four mutators: the clients train honestly, on bad data."""

import numpy as np
from numpy.random import Generator

from fedserve.errors import ConfigError
from fedserve.tasks.dataset import Examples, Rows
from fedserve_lab.attacks.base import Attack, class_count
from fedserve_lab.settings import Share


class LabelFlip(Attack):
    """Gives a share of the examples a random other label."""

    strength: Share = 1

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        classes = class_count(classes, "label-flip")
        rows = rng.choice(shard.size, round(self.strength * shard.size), replace=False)
        shard.targets[rows] = (shard.targets[rows] + rng.integers(1, classes, len(rows))) % classes
        return shard


class Noise(Attack):
    """Adds Gaussian noise of `strength` times each example's own standard deviation."""

    strength: float = 1

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        inputs = shard.inputs
        if inputs.dtype != np.uint8 and inputs.dtype.kind != "f":
            raise ConfigError(f"noise needs images or real-valued inputs, not {inputs.dtype}")
        spread = inputs.std(axis=tuple(range(1, inputs.ndim)), keepdims=True, dtype=np.float32)
        noisy = inputs + self.strength * spread * rng.standard_normal(inputs.shape, np.float32)
        if inputs.dtype == np.uint8:
            noisy = noisy.clip(0, 255).round()
        return Examples(noisy.astype(inputs.dtype), shard.targets)


class Delete(Attack):
    """Deletes a share of every class."""

    strength: Share = 0.75

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        return _without_share(shard, np.arange(class_count(classes, "delete")), self.strength, rng)


class Unbalance(Attack):
    """Deletes a share of each class that is smaller than the client's average."""

    strength: Share = 0.75

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        class_count(classes, "unbalance")
        if not shard.size:
            return shard
        labels, counts = np.unique(shard.targets, return_counts=True)
        small = labels[counts < counts.mean()]
        return _without_share(
            shard, small if len(small) else rng.choice(labels, 1), self.strength, rng
        )


class Overlap(Attack):
    """Appends copies of a share of the largest class, labelled as the second largest."""

    strength: Share = 0.75

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        class_count(classes, "overlap")
        labels, counts = np.unique(shard.targets, return_counts=True)
        if len(labels) < 2:
            return shard
        if counts.min() == counts.max():
            largest, second = rng.choice(labels, 2, replace=False)
        else:
            second, largest = labels[counts.argsort(kind="stable")[-2:]]
        copied = _share_of_class(shard, largest, self.strength, rng)
        grown = shard.take(np.concatenate([np.arange(shard.size), copied]))
        grown.targets[shard.size :] = second
        return grown


def _share_of_class(shard: Examples, label: int, share: float, rng: Generator) -> Rows:
    rows = np.flatnonzero(shard.targets == label)
    return rng.choice(rows, round(share * len(rows)), replace=False)


def _without_share(shard: Examples, labels: Rows, share: float, rng: Generator) -> Examples:
    keep = ~np.isin(shard.targets, labels)
    for label in labels:
        keep[_share_of_class(shard, label, 1 - share, rng)] = True
    return shard.take(np.flatnonzero(keep))
