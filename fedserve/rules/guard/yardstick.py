"""What honest training on lopsided data looks like, from the server's own.

It is one clue, and can be wrong: the server sees neither a site's schedule nor its noise. Trusting
the server's training for the scale is FLTrust's idea (Cao et al., 2021).
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedserve.kernels.base import Backend, Floats, UpdateMatrix, Vector
from fedserve.rules.base import RoundContext, Trainer

_SMALLEST_SLICE, _LARGEST_SLICE = 32, 2000
_LONGEST_REUSE = 16
_SLIGHT_CHANGE = 0.15  # so that a smooth schedule does not have the server train in every round
# Lengths grow with size by a power near 1/2 where noise rules, and nearer 1 where learning does.
# A site gets the benefit of the doubt on either side of the slice's size.
_POWER_BELOW, _POWER_ABOVE = 0.25, 0.75


def size_factors(sizes: Floats, usual: float) -> Floats:
    """How much longer than one of the `usual` size each site's update may be."""
    return (sizes / usual) ** np.where(sizes > usual, _POWER_ABOVE, _POWER_BELOW)


def alignments(rows: UpdateMatrix, progress: Vector) -> Floats:
    """Each row's cosine with the run's progress so far."""
    lengths = np.sqrt(rows.squared_norms * rows.backend.matrix([progress]).squared_norms[0])
    return np.divide(rows.matvec(progress), lengths, out=np.zeros(rows.n), where=lengths > 0)


@dataclass
class Yardstick:
    """The last two measurements, as plain JSON values."""

    size: int = 0
    lengths: list[float] = field(default_factory=list)
    alignments: list[float] = field(default_factory=list)
    buffers: float = 0.0
    """The norm of the trained model's."""
    due: int = 0
    confirmed: bool = False
    """Whether sites' updates of that length have been seen to help."""
    settings: dict[str, Any] | None = None
    """Those that it was measured with."""

    @property
    def length(self) -> float:
        """One slice that happens to be easy must not set it. Zero if there is no measurement."""
        return max(self.lengths[-1], float(np.mean(self.lengths))) if self.lengths else 0.0

    @property
    def alignment(self) -> float:
        return min(self.alignments, default=0.0)

    def refresh(
        self, context: RoundContext, backend: Backend, progress: Vector, size: float
    ) -> None:
        """Trains on half of the classes: in rounds 1, 2, 4 and so on, and for new settings."""
        trainer, random = context.validator, context.random()
        if not isinstance(trainer, Trainer):
            return
        if self.settings is not None and not _are_alike(self.settings, context.training):
            self.lengths, self.due = [], 0
        if context.number < self.due:
            return
        self.settings = json.loads(json.dumps(dict(context.training), default=str))
        self.due = context.number + min(context.number, _LONGEST_REUSE)
        size = max(size, _SMALLEST_SLICE)
        count = math.ceil(min(size, _LARGEST_SLICE, trainer.most_examples or math.inf))
        classes = random.permutation(np.unique(trainer.strata))
        pool = np.flatnonzero(np.isin(trainer.strata, classes[: (len(classes) + 1) // 2]))
        examples = np.resize(random.permutation(pool), count)
        update = trainer.train(context.model, examples, int(random.integers(2**31)))
        if backend.first_non_finite(update) is not None:
            return
        own = backend.matrix([update[: len(progress)]])
        rescaled = [length * math.sqrt(count / self.size) for length in self.lengths[-1:]]
        self.size, self.lengths = count, [*rescaled, math.sqrt(own.squared_norms[0])]
        if len(progress) < len(update) and update[len(progress) :].any():
            trained = (context.model + update)[len(progress) :]
            self.buffers = math.sqrt(backend.matrix([trained]).squared_norms[0])
        if progress.any():
            self.alignments = [*self.alignments[-1:], float(alignments(own, progress)[0])]


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(_are_alike(first.get(key), second.get(key)) for key in {*first, *second})
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=_SLIGHT_CHANGE)
    return first == json.loads(json.dumps(second, default=str))
