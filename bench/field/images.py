"""Classification, multi-label, segmentation and denoising, on images of 14 or 16 pixels a side."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from bench.field.problem import (
    Array,
    Problem,
    carve,
    cosine,
    inverted,
    joined,
    make_task,
    mlp,
    negated,
    other_classes,
    r_squared,
    unscaled,
    warm_up,
)
from fedserve.tasks import cifar10, femnist
from fedserve.tasks.dataset import Examples
from fedserve.tasks.fashion_mnist_files import find_folder, read_split
from fedserve_lab import partitions

_SCANNERS = ((1.0, 0.0), (1.3, 0.2), (0.7, -0.1), (3.0, 1.5))  # gain and offset


class Pixels(nn.Flatten):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.flatten(1) / 255


class _ImageToImage(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, width, 3, padding=1, padding_mode="replicate")
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.norms = nn.ModuleList([nn.BatchNorm2d(width), nn.BatchNorm2d(width)])
        self.last = nn.Conv2d(width, channels, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden = self.norms[0](self.first(images)).relu()
        return self.last(self.norms[1](self.second(hidden)).relu())


def _halved(examples: Examples) -> Examples:
    pixels = functional.avg_pool2d(torch.tensor(examples.inputs).float(), 2)
    return Examples(pixels.round().byte().numpy(), examples.targets)


@cache
def _garments() -> Examples:
    return _halved(read_split(find_folder(None), "train"))


def drawn_garments(count: int, random: Generator) -> Examples:
    return _garments().take(random.permutation(_garments().size)[:count])


def negative_images(pixels: Array) -> Array:
    return 255 - pixels


def fashion(random: Generator, samples: Path | None) -> Problem:
    everything = drawn_garments(39_000, random)
    validation, test, train = carve(everything, [5000, 4000], np.arange(everything.size))
    sites = list(map(train.take, partitions.by_degree(train.targets, 10, 100, 0.4, random)))
    task = make_task(nn.Sequential(Pixels(), mlp(196, 64, 10)), validation, "sgd", 0.1, 16)
    return Problem(task, sites, [test], 40, other_classes(10), negative_images, 10, 10)


def fashion_pairs(random: Generator, samples: Path | None) -> Problem:
    """Each site has two classes at most, as in the paper that introduced FedAvg."""
    everything = drawn_garments(13_000, random)
    validation, test, train = carve(everything, [1000, 4000], np.arange(everything.size))
    shards = np.argsort(train.targets, kind="stable").reshape(80, -1)
    sites = list(map(train.take, random.permutation(shards).reshape(40, -1)))
    task = make_task(nn.Sequential(Pixels(), mlp(196, 64, 10)), validation, "sgd", 0.05, 16)
    return Problem(task, sites, [test], 40, other_classes(10), negative_images, 10, 10)


def digits(random: Generator, samples: Path | None) -> Problem:
    pixels, labels = load_digits(return_X_y=True)
    everything = Examples((pixels / 16).astype(np.float32), labels)
    validation, test, train = carve(everything, [100, 500], random.permutation(everything.size))
    sites = list(map(train.take, partitions.by_dirichlet(train.targets, 10, 12, 0.3, random)))
    task = make_task(mlp(64, 32, 10), validation, "momentum", 0.05, 16)
    return Problem(task, sites, [test], 40, other_classes(10), unscaled, 10, enrolled=True)


def screening(random: Generator, samples: Path | None) -> Problem:
    """One class against the rest. Most sites hardly see it, and a specialist sees little else."""
    everything = drawn_garments(20_000, random)
    found = Examples(everything.inputs, np.isin(everything.targets, (0, 6)).astype(np.int64))
    validation, test, train = carve(found, [300, 4000], np.arange(found.size))
    pools, sites = [iter(np.flatnonzero(train.targets == label)) for label in (0, 1)], []
    for size, prevalence in ((600, 0.02), (400, 0.1), (300, 0.2), (200, 0.3), (150, 0.9)):
        labels = random.random(size) < prevalence
        sites.append(train.take(np.array([next(pools[label]) for label in labels.tolist()])))
    task = make_task(nn.Sequential(Pixels(), mlp(196, 32, 2)), validation, "adamw", 1e-3, 32)
    return Problem(task, sites, [test], 25, other_classes(2), negative_images, 2, enrolled=True)


def _micro_f1(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    found = outputs > 0
    return float(2 * (found * targets).sum() / (found.sum() + targets.sum()))


def multi_label(random: Generator, samples: Path | None) -> Problem:
    """Which garments are in a pair. Sites differ in the first of the two."""
    first, second = (drawn_garments(8000, random) for _ in range(2))
    pixels = np.concatenate([first.inputs, second.inputs], axis=1)
    present = np.eye(10, dtype=np.float32)[[first.targets, second.targets]].max(axis=0)
    validation, test, train = carve(Examples(pixels, present), [1000, 3000], np.arange(8000))
    shards = partitions.by_dirichlet(first.targets[4000:], 10, 8, 0.5, random)
    model = nn.Sequential(Pixels(), mlp(392, 64, 10))
    task = make_task(model, validation, "momentum", 0.2, 32, 1, nn.BCEWithLogitsLoss(), _micro_f1)
    return Problem(
        task,
        list(map(train.take, shards)),
        [test],
        25,
        lambda targets, _: np.roll(targets, 1, axis=1),
        negative_images,
        enrolled=True,
        schedule=warm_up,
    )


def _overlap_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    chances = outputs.sigmoid()
    overlap = 2 * (chances * targets).sum() / (chances.sum() + targets.sum())
    return functional.binary_cross_entropy_with_logits(outputs, targets) + 1 - overlap


def _scanned(count: int, random: Generator) -> list[Examples]:
    """For each scanner, noisy pictures and the garments' outlines."""
    parts = []
    for gain, offset in _SCANNERS:
        clean = drawn_garments(count, random).inputs / np.float32(255)
        noisy = clean + 0.3 * random.standard_normal(clean.shape, np.float32)
        parts.append(Examples(gain * noisy + offset, (clean > 0.25).astype(np.float32)))
    return parts


def segmentation(random: Generator, samples: Path | None) -> Problem:
    """Scored by Dice, which is the F1 of pixels."""
    validation, tests = joined(_scanned(32, random)), [joined(_scanned(100, random))]
    task = make_task(
        _ImageToImage(1, 6), validation, "adamw", 5e-3, 16, 1, _overlap_loss, _micro_f1
    )
    return Problem(task, _scanned(160, random), tests, 15, inverted, lambda images: 255 * images)


def segmentation_local(random: Generator, samples: Path | None) -> Problem:
    problem = segmentation(random, samples)
    return replace(problem, tests=_scanned(100, random), local=["norms."], rounds=20)


def handwriting(random: Generator, samples: Path | None) -> Problem:
    assert samples
    source = femnist.make_task(int(random.integers(2**31)), samples, 300)
    data = source.data()
    train, writers = _halved(data.train), list((data.groups or {}).values())
    sites = [train.take(writers[index]) for index in random.permutation(len(writers))[:60]]
    model = nn.Sequential(Pixels(), mlp(196, 96, femnist.CLASSES))
    task = make_task(model, _halved(source.validation), "momentum", 0.05, 16)
    labels, classes = other_classes(femnist.CLASSES), femnist.CLASSES
    return Problem(task, sites, [_halved(data.test)], 40, labels, negative_images, classes, 15)


def photographs(random: Generator, samples: Path | None) -> Problem:
    """The rarest class has a fifth of the commonest one's examples, in all of the data."""
    assert samples
    photos = _halved(cifar10.make_task(0, samples).data().train)
    kept = random.random(photos.size) < 0.2 ** (photos.targets / 9)
    everything = Examples((photos.inputs / np.float32(64) - 2).astype(np.float32), photos.targets)
    order = random.permutation(np.flatnonzero(kept))
    validation, test, train = carve(everything, [200, 1200], order)
    sites = list(map(train.take, partitions.by_dirichlet(train.targets, 10, 16, 0.3, random)))
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=2),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Flatten(),
        mlp(784, 32, 10),
    )
    task = make_task(model, validation, "momentum", 0.02, 16)
    return Problem(task, sites, [test], 25, other_classes(10), unscaled, 10, 8, True, cosine)


def denoising(random: Generator, samples: Path | None) -> Problem:
    """Each site holds other kinds of photograph, with its own level of noise."""
    assert samples
    photos = _halved(cifar10.make_task(0, samples).data().test)
    clean = (photos.inputs / np.float32(64) - 2).astype(np.float32)
    levels = (0.4 + 0.06 * photos.targets[:, None, None, None]).astype(np.float32)
    everything = Examples(clean + levels * random.standard_normal(clean.shape, np.float32), clean)
    order = random.permutation(everything.size)
    rest = order[380:1280][np.argsort(photos.targets[order[380:1280]], kind="stable")]
    validation, test, _ = carve(everything, [80, 300], order)
    sites = carve(everything, [256, 48, 192, 96, 224, 80], rest)[:-1]
    task = make_task(
        _ImageToImage(3, 8), validation, "momentum", 0.03, 16, 1, nn.MSELoss(), r_squared
    )
    return Problem(task, sites, [test], 15, negated, unscaled, enrolled=True, schedule=cosine)
