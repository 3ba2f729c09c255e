"""Regressions and the hospitals."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import Generator
from sklearn.datasets import load_diabetes, make_friedman1
from torch import nn

from bench.field.problem import (
    Array,
    Problem,
    carve,
    make_task,
    mlp,
    negated,
    other_classes,
    r_squared,
    unscaled,
)
from fedserve.tasks import heart_disease
from fedserve.tasks.dataset import Examples


def regression(
    data: tuple[Array, Array], sizes: Sequence[int], validation_size: int, random: Generator
) -> tuple[Examples, list[Examples], Examples]:
    """The sites differ in the first feature."""
    inputs, targets = (((x - x.mean(0)) / x.std(0)).astype(np.float32) for x in data)
    everything = Examples(inputs, targets[:, None])
    order = random.permutation(everything.size)
    validation, train, test = carve(everything, [validation_size, sum(sizes)], order)
    by_feature = np.argsort(train.inputs[:, 0] + 0.5 * random.standard_normal(train.size))
    return validation, carve(train, sizes, by_feature)[:-1], test


def friedman(random: Generator, samples: Path | None) -> Problem:
    data = make_friedman1(7500, 10, noise=1.0, random_state=int(random.integers(2**31)))
    validation, sites, test = regression(data, [2500, 1200, 700, 400, 125], 500, random)
    task = make_task(mlp(10, 32, 1), validation, "adamw", 3e-3, 64, 1, nn.MSELoss(), r_squared)
    return Problem(task, sites, [test], 25, negated, unscaled)


def friedman_enrolled(random: Generator, samples: Path | None) -> Problem:
    problem = friedman(random, samples)
    config = {**problem.task.config, "optimiser": "sgd", "rate": 0.05}
    return replace(problem, task=replace(problem.task, config=config), enrolled=True)


def diabetes(random: Generator, samples: Path | None) -> Problem:
    data = load_diabetes(return_X_y=True)
    validation, sites, test = regression(data, [100, 70, 45, 30, 20], 60, random)
    task = make_task(mlp(10, 32, 1), validation, "adamw", 3e-3, 16, 2, nn.MSELoss(), r_squared)
    return Problem(task, sites, [test], 60, negated, unscaled)


def hospitals(random: Generator, samples: Path | None, validation_size: int = 130) -> Problem:
    assert samples
    source = heart_disease.make_task(int(random.integers(2**31)), samples, validation_size)
    data = source.data()
    sites = [data.train.take(rows) for rows in (data.groups or {}).values()]
    task = make_task(mlp(data.test.inputs.shape[1], 16, 2), source.validation, "adamw", 5e-3, 16)
    return Problem(task, sites, [data.test], 20, other_classes(2), unscaled, 2, enrolled=True)


def hospitals_noised(random: Generator, samples: Path | None) -> Problem:
    problem = hospitals(random, samples, validation_size=50)
    largest = sorted(problem.sites, key=lambda site: site.size)[1:]
    return replace(problem, sites=largest, privacy=(0.3, 0.25), enrolled=False, rounds=30)
