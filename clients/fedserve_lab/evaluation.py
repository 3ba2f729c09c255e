"""Tests a round's model, with every client process taking an equal share of the examples."""

from collections.abc import Iterable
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


def plain_test(scenario: Scenario) -> Examples | None:
    """A task's `evaluate` brings its own data, and its model's outputs may be of any kind."""
    return None if scenario.task.evaluate else scenario.data.test


def share_of_tests(test: Examples | None, worker: int, workers: int) -> Batches:
    """A worker's batches. They are cut alike however many workers there are."""
    if test is None:
        return []
    starts = np.array_split(np.arange(0, test.size, BATCH), workers)[worker]
    return [test.inputs[start : start + BATCH] for start in starts]


class Evaluation:
    """Scores as the server does, but on the test data. The workers' part runs in the background."""

    def __init__(self, scenario: Scenario, pool: Pool, weights: dict[str, NDArray[Any]]) -> None:
        self._scenario, self._weights, self._backdoor = scenario, weights, scenario.backdoor_test
        shares = (share_of_tests(self._backdoor, index, pool.size) for index in range(pool.size))
        self._jobs = [
            pool.submit("predict", weights, share, worker=index)
            for index, share in enumerate(shares)
        ]

    def done(self) -> bool:
        return all(job.future.done() for job in self._jobs)

    def write_to(self, result: RoundResult) -> float:
        """Waits for the scores, and returns the workers' seconds."""
        import torch

        from fedserve.validation.metric import accuracy, are_class_scores, score_outputs

        task, shares = self._scenario.task, [job.result() for job in self._jobs]

        def paired(test: Examples, parts: Iterable[Batches]) -> tuple[torch.Tensor, torch.Tensor]:
            outputs = np.concatenate([batch for part in parts for batch in part])
            return torch.tensor(outputs), torch.tensor(test.targets)

        if test := plain_test(self._scenario):
            pair = paired(test, (share.plain for share in shares))
            result.accuracy = score_outputs(task, *pair, are_class_scores(*pair))
        if self._backdoor and self._backdoor.size:
            pair = paired(self._backdoor, (share.triggered for share in shares))
            result.backdoor_accuracy = accuracy(*pair)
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
