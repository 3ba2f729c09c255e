"""Accuracy against ε, through the server's engine, selection and ledger, without a network."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from sklearn.datasets import make_friedman1
from torch import nn

from bench.field.images import Pixels, drawn_garments, negative_images
from bench.field.problem import (
    Problem,
    carve,
    make_task,
    mlp,
    negated,
    other_classes,
    r_squared,
    unscaled,
)
from bench.field.sites import Sites
from bench.field.suite import ATTACKING_SHARE
from bench.field.tabular import regression
from fedserve.config import RunConfig
from fedserve.engine.engine import run_round
from fedserve.engine.setup import set_up
from fedserve.engine.state import Collected, Contribution, EngineState
from fedserve.kernels.cpu import CpuBackend
from fedserve.privacy.ledger import Ledger
from fedserve.rounds.sampling import sample
from fedserve.seeding import seeded
from fedserve.tensors.state import ModelState

SITES, PER_ROUND, ROUNDS, ROUNDS_PER_SITE = 2000, 250, 30, 4
_EXAMPLES, _STEPS, _VALIDATION, _SCORED_ROUNDS = 24, 3, 500, 3


def _garments(random: Generator, model: nn.Module, classes_each: int) -> Problem:
    everything = drawn_garments(_VALIDATION + 4000 + SITES * _EXAMPLES, random)
    validation, test, train = carve(everything, [_VALIDATION, 4000], np.arange(everything.size))
    shards = np.argsort(train.targets, kind="stable").reshape(SITES * classes_each, -1)
    sites = list(map(train.take, random.permutation(shards).reshape(SITES, -1)))
    task = make_task(nn.Sequential(Pixels(), model), validation, "sgd", 0.2, _EXAMPLES // _STEPS)
    return Problem(task, sites, [test], ROUNDS, other_classes(10), negative_images, 10)


def _friedman(random: Generator) -> Problem:
    size = SITES * _EXAMPLES + _VALIDATION + 4000
    data = make_friedman1(size, 10, noise=1.0, random_state=int(random.integers(2**31)))
    validation, sites, test = regression(data, [_EXAMPLES] * SITES, _VALIDATION, random)
    task = make_task(
        mlp(10, 32, 1), validation, "sgd", 0.04, _EXAMPLES // _STEPS, 1, nn.MSELoss(), r_squared
    )
    return Problem(task, sites, [test], ROUNDS, negated, unscaled)


class _Together(Sites):
    """The task's SGD for all of a round's sites in one batch, which is many times as fast."""

    def _train_all(
        self, names: Sequence[str], state: ModelState, number: int
    ) -> list[Contribution]:
        task, specs = self.problem.task, state.layout.exchanged
        start = {name: torch.tensor(values) for name, values in state.tensors().items()}

        def loss(weights: Any, inputs: torch.Tensor, targets: torch.Tensor) -> Any:
            outputs = torch.func.functional_call(self.model, weights, inputs)
            return (task.loss or nn.functional.cross_entropy)(outputs, targets)

        def update(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            weights = start
            for first in range(_STEPS):
                slopes = torch.func.grad(loss)(
                    weights, inputs[first::_STEPS], targets[first::_STEPS]
                )
                weights = {k: x - task.config["rate"] * slopes[k] for k, x in weights.items()}
            return torch.cat([(weights[x.name] - start[x.name]).flatten() for x in specs])

        data = (np.stack(part) for part in zip(*map(self.data.get, names), strict=True))
        rows = torch.func.vmap(update)(*map(torch.as_tensor, data)).numpy()
        return [
            Contribution(*each, state.integers, _EXAMPLES) for each in zip(names, rows, strict=True)
        ]


class Crowd(NamedTuple):
    build: Callable[[Generator], Problem]
    clip: float


CROWDS = {
    "linear": Crowd(lambda random: _garments(random, nn.Linear(196, 10), 6), 0.7),
    "two-classes": Crowd(lambda random: _garments(random, mlp(196, 24, 10), 2), 0.35),
    "friedman": Crowd(_friedman, 0.15),
}


class Case(NamedTuple):
    task: str
    seed: int
    epsilon: float
    rule: str
    """`fedavg`, `screen-each`, or `honest`: FedAvg while the attackers stay silent."""
    attack: str = "none"


def score(case: Case) -> float:
    """In points on the test data, over the last rounds."""
    crowd = CROWDS[case.task]
    with seeded(case.seed):
        problem = crowd.build(np.random.default_rng(case.seed))
    attackers = 0 if case.attack == "none" else int(ATTACKING_SHARE * SITES)
    sites = _Together(problem, case.attack, attackers, case.seed)
    privacy = {"clip": crowd.clip, "epsilon": case.epsilon, "rounds_per_site": ROUNDS_PER_SITE}
    config = RunConfig.parse(
        {
            "rule": "fedavg" if case.rule == "honest" else case.rule,
            "clients_per_round": PER_ROUND,
            "optimizer": {"name": "fedavgm", "beta1": 0.6},
            "privacy": privacy,
            "report_score": False,
            "seed": case.seed,
        }
    )
    setup = replace(set_up(config, problem.task, CpuBackend(1)), quorum=1, noise_seed=case.seed)
    assert setup.privacy
    ledger, scores = Ledger(setup.privacy, {}), []
    state = EngineState(ModelState.of(problem.task.model, setup.layout))
    for number in range(1, ROUNDS + 1):
        selected = sample(set(sites.names) - ledger.exhausted, PER_ROUND, case.seed, number, {})
        names = [x for x in selected if not (case.rule == "honest" and x in sites.faulty)]
        collected = Collected(number, 0, 0, sites.answer(names, state.model, number))
        state = run_round(setup, state, collected).state
        ledger.enter(ledger.after_round(selected))
        if number > ROUNDS - _SCORED_ROUNDS:
            scores.append(sites.test_score(state.model))
    assert ledger.worst_epsilon() <= case.epsilon
    return 100 * mean(scores)
