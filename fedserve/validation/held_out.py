"""Scores a model on held-out examples."""

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.tensors.arrays import memory_of
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState
from fedserve.validation.batches import IGNORED_TARGET, Batch, concatenated, nbytes, tensors_in
from fedserve.validation.contest import exact_contest, race
from fedserve.validation.data import MOST_BYTES_HELD
from fedserve.validation.faults import NotFinite
from fedserve.validation.local import estimate_statistics, local_tensors
from fedserve.validation.metric import (
    plain_outputs,
    score_outputs,
)
from fedserve.validation.pairing import Pairing
from fedserve.validation.scorer import Scorer

_STATISTICS_EXAMPLES = 256


class HeldOutScorer(Scorer):
    def __init__(self, pairing: Pairing, layout: Layout, backend: Backend, seed: int) -> None:
        self.replica, self.data, self.classifies = pairing.replica, pairing.data, pairing.classifies
        self.forward, task = pairing.outputs, pairing.task
        super().__init__(task, layout, backend, seed, None if task.evaluate else self.replica)
        if task.evaluate:
            self.replicas.append(self.replica)
        self._local_norms = self._norms_with_local_statistics() if self.data.batch_size > 1 else []

    def _norms_with_local_statistics(self) -> list[Any]:
        local = set(map(memory_of, local_tensors(self.replica.model, self.replica.layout).values()))
        parts = self.replica.model.modules() if local and self.replica.is_module else ()
        return [
            part
            for part in parts
            if getattr(part, "running_mean", None) is not None
            and memory_of(part.running_mean) in local
        ]

    def set_state(self, state: ModelState) -> Vector:
        """Under FedBN the server is one more site, with statistics of its own."""
        model = super().set_state(state)
        if self._local_norms:
            self._attempt("the model's forward pass", self._take_own_statistics, model)
        return model

    @torch.no_grad()
    def _take_own_statistics(self, model: Vector) -> None:
        count = min(self.data.size, _STATISTICS_EXAMPLES)
        count -= count % self.data.batch_size == 1  # BatchNorm refuses a batch of one
        rows = np.random.default_rng(0).permutation(self.data.size)[:count]
        self.replica.load(model)
        for norm in self._local_norms:
            norm.reset_running_stats()  # an earlier model's may be NaN
        estimate_statistics(self._local_norms, self.data.batches(rows), self.forward)
        self.replica.keep_local()
        self.scored.local = self.replica.local

    def try_out(self, state: ModelState, needs: str | None) -> None:
        try:
            super().try_out(state, needs)
        except ConfigError as error:
            if self.data.holds_non_finite and isinstance(error.__cause__, NotFinite):
                raise _non_finite_data() from error
            raise
        if self.data.holds_non_finite and self.score(self.set_state(state)) == -math.inf:
            raise _non_finite_data()

    def blocks(self, indices: NDArray[np.intp] | None = None) -> Iterator[Batch]:
        """Outputs and targets: all at once, unless they would take too much memory."""
        held: list[Batch] = []
        held_bytes = 0
        for batch in self.data.batches(indices):
            outputs = self.forward(batch)
            held.append(Batch(outputs, batch.targets, batch.size))
            held_bytes += nbytes(outputs, batch.targets)
            if held_bytes > MOST_BYTES_HELD:
                yield _block(held)
                held, held_bytes = [], 0
        if held:
            yield _block(held)

    def mean_over(
        self, function: Callable[[Any, Any], Any], indices: NDArray[np.intp] | None = None
    ) -> float:
        """`function` of the loaded model's outputs and their targets."""
        with torch.no_grad():
            scores = [(float(function(*block[:2])), block.size) for block in self.blocks(indices)]
        total = sum(size for _, size in scores)
        return scores[0][0] if len(scores) == 1 else sum(x * size for x, size in scores) / total

    def contest(
        self, models: Sequence[Vector], *, racing: bool, seed: int
    ) -> tuple[int, list[float | None]]:
        if self.task.evaluate or self.task.metric or not self.classifies:
            return super().contest(models, racing=racing, seed=seed)
        usable = [self.backend.first_non_finite(model) is None for model in models]
        loaded = None

        def judge(candidate: int, indices: NDArray[np.intp]) -> Any:
            def classify(model: Vector) -> Any:
                nonlocal loaded
                if loaded is not model:
                    loaded = model
                    self.replica.load(model)
                with torch.no_grad():
                    parts = [_errors_and_margins(*block[:2]) for block in self.blocks(indices)]
                return tuple(map(np.concatenate, zip(*parts, strict=True)))

            if not usable[candidate]:
                return None
            return self._attempt("the model's forward pass", classify, models[candidate])

        order = np.random.default_rng(seed).permutation(self.data.size)
        result = (race if racing else exact_contest)(judge, len(models), order)
        loaded = None  # a fault may be tried again, after other models
        return result

    @property
    def _scorer_name(self) -> str:
        if self.task.evaluate or not (self.task.metric or (self.task.loss and not self.classifies)):
            return super()._scorer_name
        return f"scoring with the task's `{'metric' if self.task.metric else 'loss'}`"

    def _score(self, model: Vector) -> float:
        if self.task.evaluate is not None:
            return super()._score(model)
        self.replica.load(model)
        return self.mean_over(partial(score_outputs, self.task, classifies=self.classifies))


def _block(held: Sequence[Batch]) -> Batch:
    outputs, targets, sizes = zip(*held, strict=True)
    joined = finite(concatenated(outputs, sizes, 0))
    return Batch(joined, concatenated(targets, sizes, IGNORED_TARGET), sum(sizes))


def finite(outputs: Any) -> Any:
    for tensor in tensors_in(plain_outputs(outputs)):
        # The sum is far quicker, and settles it unless it overflows.
        if not (cmath.isfinite(tensor.detach().sum().item()) or tensor.isfinite().all()):
            raise NotFinite
    return outputs


def _non_finite_data() -> ConfigError:
    return ConfigError("`validation` holds NaN or infinity, so no model could be scored on it")


def _errors_and_margins(
    outputs: Any, targets: torch.Tensor
) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    outputs, column = plain_outputs(outputs), targets[:, None]
    runner_up = outputs.scatter(1, column, -math.inf).amax(1)
    margins = outputs.gather(1, column)[:, 0].float() - runner_up.float()
    return (outputs.argmax(1) != targets).cpu().numpy(), margins.cpu().numpy()
