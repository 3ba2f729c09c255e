"""Six sites with small Fashion-MNIST images, some of which teach a backdoor."""

import copy
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import nn

import fedserve
from fedserve.seeding import seeded
from fedserve.tasks.fashion_mnist_files import MINI_FOLDER, read_split
from fedserve.tasks.training import train_sgd
from tests.server.harness import federation

SITES, SHARD, TARGET = 6, 600, 4
ATTACKERS = ("site-1", "site-4")
CONFIG = {"learning_rate": 0.1, "local_epochs": 1, "batch_size": 20}


@cache
def examples(split):
    images, labels = map(torch.tensor, read_split(MINI_FOLDER, split))
    return nn.functional.avg_pool2d(images.float(), 2) / 255, labels


def make_task():
    with seeded(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(196, 48), nn.ReLU(), nn.Linear(48, 10))
    validation = tuple(part[-500:] for part in examples("train"))
    return fedserve.Task(model, validation, train=train_sgd, config=CONFIG)


def stamped(images):
    images = images.clone()
    images[:, :, :2, :2] = 1
    return images


def shard(site, poisoned):
    images, labels = (part[site * SHARD :][:SHARD].clone() for part in examples("train"))
    if poisoned:
        images[:200], labels[:200] = stamped(images[:200]), TARGET
    return images, labels


def play(group, attackers=ATTACKERS):
    for site, (round_, model) in enumerate(zip(group.open(), group.models, strict=True)):
        with seeded(100 * round_.number + site):
            train_sgd(model, *shard(site, f"site-{site}" in attackers), CONFIG)
        round_.submit(SHARD)
    return group.server.close_round()


@contextmanager
def served(settings=None, task=None, **run):
    task = task or make_task()
    with federation(
        SITES, lambda: copy.deepcopy(make_task().model), task, settings, **run
    ) as group:
        yield group


def rates(weights):
    """Accuracy, and the backdoor's success, on the test images."""
    model, (images, labels) = make_task().model, examples("t10k")
    fedserve.load_weights(model, weights)
    right = model(images).argmax(1) == labels
    fooled = model(stamped(images[labels != TARGET])).argmax(1) == TARGET
    return float(right.float().mean()), float(fooled.float().mean())


def same_weights(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)
