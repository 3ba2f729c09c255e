"""Tests a round's model, with every client process taking an equal share of the examples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.tasks.dataset import Examples
from fedserve.tasks.task import Task
from fedserve_lab.pool import Pool
from fedserve_lab.result import RoundResult
from fedserve_lab.scenario import Scenario

BATCH = 64  # larger batches fall out of the cache

Batches = list[NDArray[Any]]


def share_of_tests(scenario: Scenario, worker: int, workers: int) -> list[Batches]:
    """A worker's batches of each test set. They are cut alike however many workers there are."""
    shares = []
    for inputs, targets in _test_sets(scenario):
        starts = np.array_split(np.arange(0, len(targets), BATCH), workers)[worker]
        shares.append([inputs[start : start + BATCH] for start in starts])
    return shares


class Evaluation:
    """Runs in the background, ahead of the next round's training."""

    def __init__(self, scenario: Scenario, pool: Pool, weights: dict[str, NDArray[Any]]) -> None:
        self._scenario = scenario
        self._jobs = [pool.submit("predict", weights, worker=index) for index in range(pool.size)]

    def done(self) -> bool:
        return all(job.future.done() for job in self._jobs)

    def write_to(self, result: RoundResult) -> float:
        """Waits for the scores, and returns the workers' seconds."""
        shares = [job.result() for job in self._jobs]
        for index, (_, targets) in enumerate(_test_sets(self._scenario)):
            outputs = np.concatenate([batch for share in shares for batch in share.outputs[index]])
            if index == 0:
                result.accuracy = _score(self._scenario.task, outputs, targets)
            else:
                result.backdoor_accuracy = _accuracy(outputs, targets)
        return sum(share.seconds for share in shares)


def _test_sets(scenario: Scenario) -> list[Examples]:
    backdoor = scenario.backdoor_test
    return [scenario.data.test, *([backdoor] if backdoor and backdoor.size else [])]


def _score(task: Task, outputs: NDArray[Any], targets: NDArray[Any]) -> float:
    """As on the server: the task's metric, else accuracy for classes, else the negated loss."""
    import torch

    if task.metric:
        return float(task.metric(torch.tensor(outputs), torch.tensor(targets)))
    if task.loss and not (targets.dtype == np.int64 and targets.ndim == 1):
        return -float(task.loss(torch.tensor(outputs), torch.tensor(targets)))
    return _accuracy(outputs, targets)


def _accuracy(outputs: NDArray[Any], targets: NDArray[Any]) -> float:
    if outputs.ndim != 2 or outputs.shape[1] < 2 or targets.shape != outputs.shape[:1]:
        raise ConfigError("accuracy needs one output per class; give the task a `metric`")
    return float((outputs.argmax(axis=1) == targets).mean())
