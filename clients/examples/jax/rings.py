"""A Flax model that tells the points outside a circle from those inside."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

import fedserve

network = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(2)])


def make_params(seed: int = 0) -> Any:
    return network.init(jax.random.key(seed), np.zeros((1, 2), np.float32))


def points(seed: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(seed).normal(size=(500, 2)).astype(np.float32)
    return inputs, (np.linalg.norm(inputs, axis=1) > 1.2).astype(int)


def accuracy(params: Any, seed: int) -> float:
    inputs, targets = points(seed)
    return float((network.apply(params, inputs).argmax(1) == targets).mean())


def make_task(seed: int) -> fedserve.Task:
    return fedserve.Task(make_params(seed), evaluate=lambda params: accuracy(params, 100))
