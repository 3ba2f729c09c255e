"""FoolsGold (Fung et al., 2020): clients whose histories point the same way lose weight."""

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.parameters import flag

_LARGEST = np.finfo(np.float32).max
# Float32 products leave identical histories this far from a cosine of 1.
_ROUNDING = 1e-6


def foolsgold_weights(gram: Floats) -> tuple[Floats, Floats]:
    """Each history's weight from 0 to 1, and its largest cosine with another."""
    norms = np.sqrt(gram.diagonal())
    lengths = np.outer(norms, norms)
    cosines = np.divide(gram, lengths, out=np.zeros_like(gram), where=lengths > 0)
    np.fill_diagonal(cosines, 0)
    likeness = cosines.max(axis=1)
    own, other = likeness[:, None], likeness[None, :]
    pardoned = cosines * np.divide(own, other, out=np.ones_like(gram), where=own < other)
    weights = np.clip(1 - pardoned.max(axis=1), 0, 1)
    if weights.max() < _ROUNDING:
        return np.zeros_like(weights), likeness
    weights /= weights.max()
    weights[weights == 1] = 0.99
    with np.errstate(divide="ignore"):
        return np.clip(np.log(weights / (1 - weights)) + 0.5, 0, 1), likeness


def _extended(history: NDArray[np.float32] | None, row: NDArray[np.float32]) -> NDArray[np.float32]:
    if history is None:
        return row.copy()
    with np.errstate(over="ignore"):  # huge updates saturate, or their sender could stop the run
        total = history + row
    return np.clip(total, -_LARGEST, _LARGEST, out=total)


class FoolsGold(Rule):
    name = "foolsgold"
    matrix_copies = 2
    remembers_clients = True

    def __init__(self, *, divide_by_n: bool = False) -> None:
        self.divide_by_n = flag("divide_by_n", divide_by_n)

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        backend = updates.backend
        histories = []
        for client_id, row in zip(context.client_ids, updates.rows, strict=True):
            key = f"{self.name}/{client_id}"
            history = _extended(context.vectors.get(key), backend.to_host(row))
            context.vectors[key] = history
            histories.append(backend.from_host(history))
        weights, likeness = foolsgold_weights(backend.matrix(histories).gram)
        if not weights.any():
            alert = "every client's history points the same way, so the model did not move"
            zero = backend.xp.zeros(updates.d, np.float32)
            return Outcome(zero, self.name, weights=weights, scores=likeness, alert=alert)
        weights /= updates.n if self.divide_by_n else weights.sum()
        return Outcome(updates.weighted_sum(weights), self.name, weights=weights, scores=likeness)
