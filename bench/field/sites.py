"""The sites of one run: they train in turn on one copy of the model."""

import copy
import time
from collections.abc import Sequence

import numpy as np
import torch

from bench.field.faults import attack_of, spoiled
from bench.field.problem import Problem
from fedserve.engine.state import Contribution
from fedserve.tensors.difference import float_difference, integer_values
from fedserve.tensors.named import load_into, named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation.metric import score_outputs
from fedserve_lab.attacks.base import RoundView


class Sites:
    def __init__(self, problem: Problem, fault: str, count: int, seed: int) -> None:
        self.problem, self.seed, self.attack = problem, seed, attack_of(fault)
        random = np.random.default_rng([seed, 1])
        self.names = [f"site-{index:03}" for index in range(len(problem.sites))]
        self.faulty = set(random.permutation(self.names)[:count].tolist())
        self.data = dict(zip(self.names, problem.sites, strict=True))
        for name in sorted(self.faulty):
            self.data[name] = spoiled(self.data[name], fault, problem, random)
        self.model = copy.deepcopy(problem.task.model)
        self._local = dict.fromkeys(self.names, self._local_tensors())
        self.training_seconds: list[float] = []

    def answer(self, names: Sequence[str], state: ModelState, number: int) -> list[Contribution]:
        """Those whose update is finite, since the server refuses the others."""
        sent = self._train_all(names, state, number)
        hostile = [each.row for each in sent if each.client_id in self.faulty]
        honest = [each.row for each in sent if each.client_id not in self.faulty]
        if hostile and self.attack.changes_updates:
            random = np.random.default_rng([self.seed, 2, number])
            own, known = np.array(hostile), np.array(honest or hostile)
            view = RoundView(own, known, not honest, len(sent), len(hostile), random)
            with np.errstate(all="ignore"):
                own[:] = self.attack.corrupt_updates(view)
            for row, corrupted in zip(hostile, own, strict=True):
                row[:] = corrupted
        return [each for each in sent if np.isfinite(each.row).all()]

    def _train_all(
        self, names: Sequence[str], state: ModelState, number: int
    ) -> list[Contribution]:
        return [self._train(name, state, number) for name in names]

    def _train(self, name: str, state: ModelState, number: int) -> Contribution:
        problem, task, data, start = (
            self.problem,
            self.problem.task,
            self.data[name],
            state.tensors(),
        )
        assert task.train
        load_into(self.model, start | self._local[name])
        random = np.random.default_rng([self.seed, 3, number, self.names.index(name)])
        if name not in self.faulty or self.attack.trains or self.attack.colludes:
            rate = task.config["rate"] * problem.schedule((number - 1) / problem.rounds)
            torch.default_generator.manual_seed(int(random.integers(2**31)))
            started = time.thread_time()
            task.train(self.model, *data, {**task.config, "rate": rate})
            self.training_seconds.append(time.thread_time() - started)
        self._local[name], tensors = self._local_tensors(), named_tensors(self.model)
        row = float_difference(tensors, start, state.layout)
        if problem.privacy:
            clip, multiplier = problem.privacy
            row *= clip / max(clip, float(np.linalg.norm(row)))
            row += multiplier * clip * random.standard_normal(len(row), np.float32)
        enrolled = problem.sites[self.names.index(name)].size if problem.enrolled else None
        return Contribution(name, row, integer_values(tensors, state.layout), data.size, enrolled)

    def _local_tensors(self) -> dict[str, torch.Tensor]:
        tensors, prefixes = named_tensors(self.model), tuple(self.problem.local)
        return {name: x.clone() for name, x in tensors.items() if name.startswith(prefixes)}

    def test_score(self, state: ModelState) -> float:
        """At least 0: a model that is worse than a constant is just as ruined as any other."""
        scores = []
        for name, test in zip(self.names, self.problem.tests, strict=False):
            if not (self.problem.local and name in self.faulty):
                load_into(self.model, state.tensors() | self._local[name])
                with torch.no_grad():
                    outputs = self.model.eval()(torch.as_tensor(test.inputs))
                targets = torch.as_tensor(test.targets)
                scores.append(score_outputs(self.problem.task, outputs, targets, True))
        return float(np.nan_to_num(scores).clip(0, 1).mean())
