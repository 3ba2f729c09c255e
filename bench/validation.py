"""`python -m bench.validation`: what choosing and fitting cost, beside four full passes.

One federation trains on Fashion-MNIST under the ensemble. In each of its rounds every form gets
the same updates, in turn, on one thread. Times are CPU seconds, so other load matters little.
"""

import argparse
import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import mean, quantiles
from typing import Any

import numpy as np
import torch

from bench.harness import WrongResult
from fedserve.kernels.base import UpdateMatrix, Vector
from fedserve.kernels.cpu import CpuBackend
from fedserve.rules.base import RoundContext
from fedserve.rules.ensemble import Ensemble
from fedserve.rules.registry import make_rule
from fedserve.seeding import seeded
from fedserve.tasks.dataset import SimulationTask
from fedserve.tasks.registry import load_task
from fedserve.tensors.describe import describe
from fedserve.tensors.difference import float_difference
from fedserve.tensors.named import load_into, named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation import make_validator
from fedserve_lab.partitions import by_degree

CLIENTS_PER_ROUND = 10
BASELINE = "four full passes"
LARGE_BATCHES = "four passes in batches of 1,000"


class Comparison:
    def __init__(self, task: SimulationTask, epochs: int, attackers: int, seed: int) -> None:
        self.task, self.attackers, self.seed = task, attackers, seed
        self.config = {**task.config, "local_epochs": epochs}
        self.backend = CpuBackend(1)
        layout = describe(task.model)
        self.state = ModelState.of(task.model, layout)
        validator = make_validator(task, layout, self.backend, self.config, seed)
        assert validator is not None
        self.validator = validator
        self.client_model = copy.deepcopy(task.model)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.regrets: list[float] = []
        self.guard_notes: dict[str, Any] = {}
        self.guard_vectors: dict[str, Any] = {}

    def run(self, rounds: int) -> None:
        for number, updates in enumerate(self._updates(rounds), start=1):
            context = RoundContext(
                client_ids=[f"{number}/{row}" for row in range(updates.n)],
                examples=np.ones(updates.n),
                number=number,
                seed=self.seed,
                model=self.state.floats,
                validator=self.validator,
            )
            self._round(updates, context)

    def _updates(self, rounds: int) -> Iterator[UpdateMatrix]:
        data, random = self.task.data(), np.random.default_rng(self.seed)
        assert self.task.train and self.task.clients and data.classes
        shards = by_degree(data.train.targets, data.classes, self.task.clients, 0.4, random)
        for _ in range(rounds):
            start = self.state.tensors()
            rows: list[Vector] = []
            for client in random.choice(len(shards), CLIENTS_PER_ROUND, replace=False):
                load_into(self.client_model, start)
                examples = data.train.take(shards[client])
                with seeded(int(random.integers(2**31))):
                    train = partial(self.task.train, self.client_model, *examples, self.config)
                    self._timed("one site's training", train)
                update = float_difference(
                    named_tensors(self.client_model), start, self.state.layout
                )
                rows.append(-10 * update if len(rows) < self.attackers else update)
            yield self.backend.matrix(rows)

    def _round(self, updates: UpdateMatrix, context: RoundContext) -> None:
        rule = partial(make_rule, clients_per_round=updates.n, validator=self.validator)
        exact = rule("ensemble", {"f": self.attackers or None})
        racing = rule("ensemble", {"f": self.attackers or None, "racing": True})
        assert isinstance(exact, Ensemble)
        steps: dict[str, Any] = {k: o.update for k, o in exact.propose(updates, context).items()}
        models = {name: self.state.stepped(step) for name, step in steps.items()}

        self._timed(LARGE_BATCHES, lambda: [self._plain_pass(model) for model in models.values()])
        scores = self._timed(
            BASELINE, lambda: {k: self.validator.score(m.floats) for k, m in models.items()}
        )
        winner = self._timed("ensemble", lambda: exact.aggregate(updates, context)).chosen
        if winner != max(scores, key=scores.get):
            raise WrongResult(f"round {context.number}: stopping early changed the winner")
        raced = self._timed("ensemble, racing", lambda: racing.aggregate(updates, context)).chosen
        self.regrets.append(scores[winner] - scores[raced])
        guarded = replace(context, notes=self.guard_notes, vectors=self.guard_vectors)
        self._timed("guard", lambda: rule("guard").aggregate(updates, guarded))
        self.state = models[winner]

    def _plain_pass(self, state: ModelState) -> list[torch.Tensor]:
        assert self.task.validation is not None
        load_into(self.client_model.eval(), state.tensors())
        with torch.no_grad():
            batches = torch.as_tensor(self.task.validation[0]).split(1000)
            return [self.client_model(batch).argmax(1) for batch in batches]

    def _timed(self, form: str, call: Callable[[], Any]) -> Any:
        start = time.process_time()
        result = call()
        self.seconds[form].append(time.process_time() - start)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="fashion-mnist")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--local-epochs", type=int, default=1)
    parser.add_argument("--attackers", type=int, choices=range(4), default=0, help="sign flippers")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(1)
    task = load_task(arguments.task, seed=arguments.seed)
    if not isinstance(task, SimulationTask):
        parser.error(f"task {arguments.task!r} has no client data")
    comparison = Comparison(task, arguments.local_epochs, arguments.attackers, arguments.seed)
    comparison.run(arguments.rounds)

    baseline = mean(comparison.seconds[BASELINE])
    print(f"| Form | Mean seconds a round | Quartiles | Speed against {BASELINE} |")
    print("|---|---|---|---|")
    for form, seconds in comparison.seconds.items():
        low, _, high = quantiles(seconds)
        speed = baseline / mean(seconds)
        print(f"| {form} | {mean(seconds):.3f} | {low:.3f}–{high:.3f} | {speed:.2f}× |")
    regret = 100 * mean(comparison.regrets)
    print(f"\nRacing's choice trailed the best by {regret:.2f} points on average.")


if __name__ == "__main__":
    main()
