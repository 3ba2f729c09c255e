"""A user's own task, attack and rule, all tiny."""

import os
import time
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from fedserve import Examples, SimulationTask, TaskData
from fedserve.rules.base import Outcome, Rule
from fedserve.tasks.training import train_sgd
from fedserve_lab.attacks import Attack


def blobs(count, rng):
    targets = np.arange(count, dtype=np.int32) % 4
    return Examples(3 * np.eye(4)[targets] + rng.normal(size=(count, 4)), targets)


def make_task(seed, sites: bool = False, trouble: str = ""):
    """With dropout and BatchNorm, so that a leak between identities would change the result."""
    rng = np.random.default_rng(seed)
    validation, train, test = blobs(100, rng), blobs(400, rng), blobs(200, rng)
    groups = {"north": np.arange(100), "south": np.arange(100, 400)} if sites else None

    def train_or_fail(*arguments):
        if trouble == "raise":
            raise ValueError("no such\ncolumn")
        if trouble == "die":
            os._exit(7)
        if trouble == "hang":
            print("training", flush=True)
            time.sleep(100)
        train_sgd(*arguments)

    return SimulationTask(
        model=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4)),
        validation=validation,
        train=train_or_fail,
        config={"learning_rate": 0.1, "local_epochs": 2, "batch_size": 10},
        data=lambda: TaskData(train, test, 4, groups),
        clients=20,
        rounds=6,
    )


class Constant(Attack):
    strength: float = 1

    def corrupt_updates(self, view):
        return np.full(view.own.shape[1], self.strength)


class Shortest(Rule):
    """Applies the shortest update, and reports every update's largest value as its score."""

    def aggregate(self, updates, context):
        shortest = updates.rows[int(updates.squared_norms.argmin())]
        return Outcome(shortest.copy(), "shortest", scores=[row.max() for row in updates.rows])


def make_regression(seed):
    inputs = np.random.default_rng(seed).normal(size=(600, 3))
    data = Examples(inputs, inputs.sum(axis=1, keepdims=True))
    return SimulationTask(
        model=nn.Linear(3, 1),
        loss=nn.functional.mse_loss,
        train=partial(train_sgd, loss=nn.functional.mse_loss),
        config={"learning_rate": 0.1, "local_epochs": 2, "batch_size": 10},
        data=lambda: TaskData(data.take(np.arange(500)), data.take(np.arange(500, 600))),
        clients=5,
        rounds=3,
    )


def make_evaluated(seed):
    """Scored by its own `evaluate`, on a scale that no default metric has."""
    return replace(make_regression(seed), evaluate=lambda model: 100 + model.weight.sum().item())
