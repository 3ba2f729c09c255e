"""Scoring through the task's own `evaluate`, and what every kind of scoring shares."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedserve.kernels.base import Backend, Vector
from fedserve.tasks.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tasks.validation.replica import Replica
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState

log = logging.getLogger("fedserve")


@contextmanager
def tolerant() -> Iterator[None]:
    """Ends the block if the task's code rejects wild values, which a client may have caused."""
    try:
        yield
    except (ValueError, ArithmeticError) as error:
        log.warning("the task's code failed on a candidate model, which ranks last: %r", error)


class Scorer:
    def __init__(self, task: Task, layout: Layout, backend: Backend, seed: int) -> None:
        self.task = task
        self.backend = backend
        self.seed = seed
        # `evaluate` brings its own data, so it gets the model on the device it was made on.
        self.scored = Replica(task.model, layout, backend, move=task.evaluate is None)
        self.replicas = [self.scored]
        self.seconds = 0.0

    def set_state(self, state: ModelState) -> None:
        """Brings integer, frozen and float64 tensors up to date; call it before each round."""
        for replica in self.replicas:
            replica.follow(state)

    def score(self, model: Vector) -> float:
        with self._timed():
            if self.backend.first_non_finite(model) is not None:
                return -math.inf
            self.scored.load(model)
            score = -math.inf
            with seeded(self.seed), tolerant():  # every candidate meets the same random numbers
                score = float(self._score_loaded())
            return score if math.isfinite(score) else -math.inf

    def contest(
        self, models: Sequence[Vector], *, racing: bool, seed: int
    ) -> tuple[int, list[float | None]]:
        """Nothing is known about the metric, so no candidate can be ruled out early."""
        scores = [self.score(model) for model in models]
        return scores.index(max(scores)), list(scores)

    def _score_loaded(self) -> float:
        assert self.task.evaluate is not None
        if self.scored.is_module:
            self.scored.model.eval()
        return self.task.evaluate(self.scored.model)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start
