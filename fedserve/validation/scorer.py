"""Scoring through the task's own `evaluate`, and what every kind of scoring shares."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.names import error_line
from fedserve.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState
from fedserve.validation.exactness import exactly
from fedserve.validation.faults import Fault, Work, outcome_of
from fedserve.validation.replica import Replica

_CURE = "Check the task's model and its validation data"
_CURES = {
    "`evaluate`": "It gets a copy of the task's model, and must return one number",
    "`metric`": "It gets (outputs, targets) as tensors on the CPU, and must return one number",
    "`loss`": "It gets (outputs, targets) as tensors, and must return their mean loss as a tensor",
    "`train`": "It gets (model, inputs, targets, config), and must train that model in place",
}


class Scorer:
    """No failure of the task's code escapes: the model ranks last, and the fault is kept."""

    def __init__(
        self, task: Task, layout: Layout, backend: Backend, seed: int, scored: Replica | None = None
    ) -> None:
        self.task = task
        self.backend = backend
        self.seed = seed
        # `evaluate` brings its own data, so it gets the model on the device it was made on.
        self.scored = scored or Replica(task.model, layout, backend, move=False)
        self.replicas = [self.scored]
        self.seconds = 0.0
        self._faults: dict[str, Fault] = {}

    def set_state(self, state: ModelState) -> Vector:
        """Takes from `state` what flat vectors do not carry, and returns its flat vector."""
        for replica in self.replicas:
            replica.follow(state)
        return self.backend.xp.asarray(state.floats)  # in a round, it is there already

    def set_training(self, config: Mapping[str, Any]) -> None:
        """The round's settings, for a scorer that trains as the sites do."""

    def take_faults(self) -> list[Fault]:
        """Since the last call, the first of each kind."""
        faults, self._faults = self._faults, {}
        return list(faults.values())

    def try_out(self, state: ModelState, needs: str | None) -> None:
        """Raises now, before any site has trained, if code that the run will call fails."""
        self.score(self.set_state(state))
        self.refuse_faults()

    def refuse_faults(self) -> None:
        for fault in self.take_faults():
            raise ConfigError(
                f"{fault.what} fails on the initial model: {error_line(fault.error)}. "
                + next((cure for name, cure in _CURES.items() if name in fault.what), _CURE)
            ) from fault.error

    def score(self, model: Vector) -> float:
        score = self.checked_score(model)
        return -math.inf if score is None else score

    def checked_score(self, model: Vector) -> float | None:
        """Like `score`, but None if the task's code fails on the model."""
        if self.backend.first_non_finite(model) is not None:
            return -math.inf
        score = self._attempt(self._scorer_name, self._score, model)
        return score if score is None or math.isfinite(score) else -math.inf

    def contest(
        self, models: Sequence[Vector], *, racing: bool, seed: int
    ) -> tuple[int, list[float | None]]:
        """Nothing is known about the metric, so no candidate can be ruled out early."""
        scores = [self.score(model) for model in models]
        return scores.index(max(scores)), list(scores)

    @property
    def _scorer_name(self) -> str:
        return "the task's `evaluate`" if self.task.evaluate else "scoring on the validation data"

    def _score(self, model: Vector) -> float:
        assert self.task.evaluate is not None
        self.scored.load(model)
        self.scored.set_to_evaluate()
        return float(self.task.evaluate(self.scored.model))

    def _attempt(self, what: str, work: Work, model: Vector, seed: int | None = None) -> Any:
        """None if `work` fails. By default, every model meets the same random numbers."""

        def repeatable(model: Vector) -> Any:
            with self._repeatably(self.seed if seed is None else seed):
                return work(model)

        result, error = outcome_of(repeatable, model)
        if error is not None:
            self._faults.setdefault(what, Fault(what, error, repeatable))
        return result

    @contextmanager
    def _repeatably(self, seed: int) -> Iterator[None]:
        """Also counts the time."""
        start, device = time.perf_counter(), self.backend.name
        try:
            with seeded(seed, device), exactly(device):
                yield
        finally:
            self.seconds += time.perf_counter() - start
