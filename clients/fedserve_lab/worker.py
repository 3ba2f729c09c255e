"""A client process. It takes on whichever client identity has work, over real gRPC."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import grpc
import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.client.client import Client
from fedserve.client.connection import Connection
from fedserve.client.round import Round
from fedserve.errors import ConfigError, UpdateRefused
from fedserve.tasks.dataset import Examples
from fedserve.tasks.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tensors.access import load_into
from fedserve.wire.chunks import frame
from fedserve_lab.messages import Evaluation, Trained, Work
from fedserve_lab.pool import serve

Metric = Callable[[Any, Any], float]

_EVALUATION_BATCH = 64  # larger batches fall out of the cache


class Host:
    def __init__(self) -> None:
        torch.set_num_threads(1)  # results then depend on neither the cores nor the workers
        torch.set_flush_denormal(True)
        self._held: dict[str, tuple[Round, NDArray[np.float32]]] = {}

    def start(self, address: str, import_path: list[str], task_parts: bytes) -> None:
        sys.path += [folder for folder in import_path if folder not in sys.path]
        self._connection = Connection(address)
        task, self._test, self._backdoor_test = cloudpickle.loads(task_parts)
        self._model, self._train, self._metric = task.model, task.train, _metric(task, self._test)

    def work(self, work: Work) -> Trained:
        """Fetches the round's model and trains it; then submits, or holds the update."""
        round_ = self._receive(work.client_id)
        started = time.perf_counter()
        if work.shard is not None:
            inputs, targets = map(torch.as_tensor, work.shard)
            self._model.zero_grad()
            with seeded(work.seed):
                self._train(self._model.train(), inputs, targets, {**round_.config, **work.config})
        seconds = time.perf_counter() - started
        update = round_.update()
        self._held[work.client_id] = round_, update
        if work.submit_as is not None:
            self.submit(work.client_id, work.submit_as, None)
        return Trained(update if work.report_update else None, seconds)

    def submit(self, client_id: str, examples: int, forged: NDArray[np.float32] | None) -> None:
        round_, trained = self._held.pop(client_id)
        with suppress(UpdateRefused):  # the server's record has the reason
            round_.submit(num_examples=examples, update=trained if forged is None else forged)

    def decline(self, client_id: str) -> None:
        self._receive(client_id).decline("the oracle leaves attackers out")

    def cut_upload(self, client_id: str) -> None:
        """Ends the stream halfway. Awaiting the server's verdict keeps the run repeatable."""
        header, (floats, _) = self._receive(client_id).encode(num_examples=1)
        try:
            self._connection.upload(header, frame([floats[: len(floats) // 2]]))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DATA_LOSS:
                raise

    def evaluate(self, weights: dict[str, NDArray[Any]]) -> Evaluation:
        started = time.perf_counter()
        load_into(self._model, weights)
        score = self._score(self._test, self._metric)
        backdoor = self._backdoor_test and self._score(self._backdoor_test, _accuracy)
        return Evaluation(score, backdoor, time.perf_counter() - started)

    def _receive(self, client_id: str) -> Round:
        # A Client keeps its last update, so one for each identity would outgrow memory.
        round_ = Client(self._connection, client_id=client_id).receive(self._model)
        assert round_, "a simulation's run has no last round"
        return round_

    def _score(self, examples: Examples, metric: Metric) -> float:
        inputs, targets = map(torch.as_tensor, examples)
        self._model.eval()
        with torch.no_grad():
            batches = map(self._model, inputs.split(_EVALUATION_BATCH))
            outputs = torch.cat([getattr(batch, "logits", batch) for batch in batches])
            return float(metric(outputs, targets))


def _metric(task: Task, test: Examples) -> Metric:
    """As on the server: the task's own, else accuracy for classes, else the negated loss."""
    loss = task.loss
    if task.metric or loss is None or (test.targets.dtype == np.int64 and test.targets.ndim == 1):
        return task.metric or _accuracy
    return lambda outputs, targets: -loss(outputs, targets)


def _accuracy(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    if outputs.ndim != 2 or outputs.shape[1] < 2 or targets.shape != outputs.shape[:1]:
        raise ConfigError("accuracy needs one output per class; give the task a `metric`")
    return (outputs.argmax(dim=1) == targets).double().mean().item()


if __name__ == "__main__":
    serve(Host)
