"""Tests a round's model, with every client process taking an equal share of the examples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import TaskError
from fedserve.kernels.cpu import CpuBackend
from fedserve.names import error_line
from fedserve.tasks.dataset import Examples
from fedserve.tensors.describe import describe
from fedserve.tensors.state import ModelState
from fedserve.validation.scorer import Scorer
from fedserve_lab.pool import Pool
from fedserve_lab.result import RoundResult
from fedserve_lab.scenario import Scenario

BATCH = 64  # larger batches fall out of the cache

Batches = list[NDArray[Any]]


def share_of_tests(scenario: Scenario, worker: int, workers: int) -> list[Batches]:
    """A worker's batches of each test set. They are cut alike however many workers there are."""
    shares = []
    for inputs, targets in _test_sets(scenario).values():
        starts = np.array_split(np.arange(0, len(targets), BATCH), workers)[worker]
        shares.append([inputs[start : start + BATCH] for start in starts])
    return shares


class Evaluation:
    """Scores as the server does, but on the test data. The workers' part runs in the background."""

    def __init__(self, scenario: Scenario, pool: Pool, weights: dict[str, NDArray[Any]]) -> None:
        self._scenario, self._weights = scenario, weights
        self._jobs = [pool.submit("predict", weights, worker=index) for index in range(pool.size)]

    def done(self) -> bool:
        return all(job.future.done() for job in self._jobs)

    def write_to(self, result: RoundResult) -> float:
        """Waits for the scores, and returns the workers' seconds."""
        import torch

        from fedserve.validation.metric import accuracy, are_class_scores, score_outputs

        task, shares = self._scenario.task, [job.result() for job in self._jobs]
        for index, (name, (_, targets)) in enumerate(_test_sets(self._scenario).items()):
            outputs = np.concatenate([batch for share in shares for batch in share.outputs[index]])
            pair = torch.tensor(outputs), torch.tensor(targets)
            if name == "backdoor":
                result.backdoor_accuracy = accuracy(*pair)
            else:
                result.accuracy = score_outputs(task, *pair, are_class_scores(*pair))
        if task.evaluate:
            result.accuracy = self._evaluated()
        return sum(share.seconds for share in shares)

    def _evaluated(self) -> float:
        task = self._scenario.task
        layout = describe(task.model)
        scorer = Scorer(task, layout, CpuBackend(1), self._scenario.settings.seed)
        score = scorer.score(scorer.set_state(ModelState.of(self._weights, layout)))
        for fault in scorer.take_faults():
            raise TaskError(f"{fault.what} failed: {error_line(fault.error)}") from fault.error
        return score


def _test_sets(scenario: Scenario) -> dict[str, Examples]:
    """A task's `evaluate` brings its own data, and its model's outputs may be of any kind."""
    sets = {} if scenario.task.evaluate else {"test": scenario.data.test}
    backdoor = scenario.backdoor_test
    return sets | ({"backdoor": backdoor} if backdoor and backdoor.size else {})
