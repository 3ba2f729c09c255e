"""FoolsGold (Fung et al., 2020): clients whose histories point the same way lose weight."""

from contextlib import suppress

import numpy as np

from fedserve.kernels.base import Backend, Floats, UpdateMatrix, Vector, row_blocks
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.memory import keep, recall
from fedserve.rules.parameters import flag

_LARGEST = np.finfo(np.float32).max
_SMALLEST = np.finfo(np.float64).tiny
# Float32 products leave identical histories this far from a cosine of 1.
_ROUNDING = 1e-6


def foolsgold_weights(gram: Floats) -> tuple[Floats, Floats]:
    """Each history's weight from 0 to 1, and its largest cosine with another."""
    norms = np.sqrt(gram.diagonal())
    inverses = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)

    def cosines(rows: slice) -> Floats:
        block = gram[rows] * inverses[rows, None] * inverses
        np.fill_diagonal(block[:, rows], 0)
        return block

    def pardoned(rows: slice) -> Floats:
        ratios = likeness[rows, None] / np.maximum(likeness, _SMALLEST)
        return cosines(rows) * np.minimum(ratios, 1)

    blocks = row_blocks(len(gram))
    likeness = np.concatenate([cosines(block).max(axis=1) for block in blocks])
    weights = np.clip(1 - np.concatenate([pardoned(block).max(axis=1) for block in blocks]), 0, 1)
    if weights.max() < _ROUNDING:
        return np.zeros_like(weights), likeness
    weights /= weights.max()
    weights[weights == 1] = 0.99
    with np.errstate(divide="ignore"):
        return np.clip(np.log(weights / (1 - weights)) + 0.5, 0, 1), likeness


def _extended(history: Vector | None, row: Vector, backend: Backend) -> Vector:
    """Huge updates saturate, or their sender could stop the run."""
    if history is None:
        return row.copy()
    if backend.is_host:  # NumPy reports an overflow, which mostly spares the second pass
        with suppress(FloatingPointError), np.errstate(over="raise"):
            return history + row
    with np.errstate(over="ignore"):
        total = history + row
    return backend.xp.clip(total, -_LARGEST, _LARGEST, out=total)


class FoolsGold(Rule):
    name = "foolsgold"
    matrix_copies = 2
    matrices_kept = 1
    remembers_clients = True

    def __init__(self, *, divide_by_n: bool = False) -> None:
        self.divide_by_n = flag("divide_by_n", divide_by_n)

    def _gram_of_histories(self, updates: UpdateMatrix, context: RoundContext) -> Floats:
        if context.stands_alone:
            return updates.gram
        backend, histories = updates.backend, []
        for client_id, row in zip(context.client_ids, updates.rows, strict=True):
            key = f"{self.name}/{client_id}"
            history = _extended(recall(context.vectors, key, backend), row, backend)
            keep(context.vectors, key, history, backend)
            histories.append(updates.held_alike(history))
        return backend.matrix(histories).gram

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        weights, likeness = foolsgold_weights(self._gram_of_histories(updates, context))
        if not weights.any():
            alert = "every client's history points the same way, so the model did not move"
            zero = updates.backend.xp.zeros(updates.d, np.float32)
            return Outcome(zero, self.name, weights=weights, scores=likeness, alert=alert)
        weights /= updates.n if self.divide_by_n else weights.sum()
        return Outcome(updates.weighted_sum(weights), self.name, weights=weights, scores=likeness)
