"""A small real learning problem, and rounds of it without a network."""

import copy
import json
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedserve.kernels.cpu import CpuBackend
from fedserve.rules.base import RoundContext
from fedserve.rules.registry import make_rule
from fedserve.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tasks.training import train_sgd
from fedserve.tensors.describe import describe
from fedserve.tensors.difference import float_difference
from fedserve.tensors.named import load_into, named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation import make_validator

BACKEND = CpuBackend(1)
CLASSES, FEATURES, SHARD = 4, 60, 100
_CENTRES = 0.3 * np.random.default_rng(0).standard_normal((CLASSES, FEATURES))


def blobs(count, seed, classes=range(CLASSES)):
    random = np.random.default_rng(seed)
    targets = random.choice(classes, size=count)
    return (_CENTRES[targets] + random.standard_normal((count, FEATURES))).astype("f4"), targets


def make_task(batch_norm=False, **changes):
    with seeded(0):
        middle = [nn.BatchNorm1d(32)] if batch_norm else []
        layers = (
            nn.Linear(FEATURES, 32),
            *middle,
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(32, CLASSES),
        )
    task = Task(
        model=nn.Sequential(*layers),
        validation=blobs(600, seed=1),
        train=train_sgd,
        config={"learning_rate": 0.1, "local_epochs": 1, "batch_size": 25},
        client_examples=SHARD,
    )
    return replace(task, **changes)


def validator_for(task):
    return make_validator(task, describe(task.model), BACKEND, {}, seed=0)


def flat(task):
    return ModelState.of(task.model, describe(task.model)).floats


class Federation:
    def __init__(self, rule, params=None, *, task=None, sizes=(SHARD,) * 10, enrolled=False):
        self.task = task or make_task()
        self.layout = describe(self.task.model)
        self.state = ModelState.of(self.task.model, self.layout)
        self.sizes, self.enrolled = list(sizes), enrolled
        self.notes, self.vectors, self.number = {}, {}, 0
        self._rule = rule, params
        self.restart()

    def restart(self):
        """Keeps only what a server keeps on disk."""
        self.validator = validator_for(self.task)
        self.rule = make_rule(
            *self._rule, clients_per_round=len(self.sizes), validator=self.validator
        )
        self.notes = json.loads(json.dumps(self.notes, allow_nan=False))

    def updates(self, flipped=(), classes_of=lambda client: range(CLASSES)):
        """Every client's update, those in `flipped` having trained on wrong labels."""
        rows, start, model = [], self.state.tensors(), copy.deepcopy(self.task.model)
        for client, size in enumerate(self.sizes):
            inputs, targets = blobs(size, [self.number, client, 2], classes_of(client))
            load_into(model, start)
            with seeded(client):
                labels = (targets + (client in flipped)) % CLASSES
                train_sgd(model, inputs, torch.from_numpy(labels), self.task.config)
            rows.append(float_difference(named_tensors(model), start, self.layout))
        return np.array(rows)

    def play(self, rows=None, claims=None):
        rows = self.updates() if rows is None else rows
        self.number += 1
        self.validator.set_state(self.state)
        context = RoundContext(
            client_ids=[f"site-{client}" for client in range(len(rows))],
            examples=np.array(claims or self.sizes, float),
            enrolled_examples=self.sizes if self.enrolled else None,
            number=self.number,
            model=self.state.floats,
            parameter_count=self.layout.parameter_count,
            validator=self.validator,
            vectors=self.vectors,
            notes=self.notes,
        )
        outcome = self.rule.aggregate(BACKEND.matrix(rows), context)
        if outcome.update is not None:
            self.state = self.state.stepped(outcome.update)
        return outcome

    def accuracy(self):
        return self.validator.score(self.state.floats)
